"""Requests to an OpenAI-compatible chat endpoint. The `openai` client does the retries."""

import json
import threading
from typing import Any

import openai

from anchorlens.errors import AnchorlensError

# Statuses that one request's text can cause, as a content filter or a length limit does.
_REJECTIONS = (400, 403, 413, 422, 451)
_FILTER_CODES = ("content_filter", "content_policy_violation")
# Sent after a failure, to tell a request that the endpoint rejects from an endpoint that fails.
_TEST_REQUEST = ("Reply with one word.", "Hello.")
# The forms of a request, as (has a temperature, has a system message), in the order in which they
# are tried. Some models take no temperature, and some no system message.
_Form = tuple[bool, bool]
_FORMS = ((True, True), (False, True), (True, False), (False, False))
# The client's own default, which is enough to show that an address is wrong.
_QUICK_RETRIES = 2
# Room for a model that thinks first. The client's own default is ten minutes.
_TIMEOUT_SECONDS = 120


class Endpoint:
    """One model at one address. Several threads may ask at once."""

    def __init__(self, model: str, base_url: str | None, api_key: str, retries: int) -> None:
        self.client = openai.OpenAI(base_url=base_url, api_key=api_key, timeout=_TIMEOUT_SECONDS)
        self._model, self._retries = model, retries
        self._form, self._lock = _FORMS[0], threading.Lock()

    def ask(self, task: str, text: str) -> str | None:
        """The reply to `text` under the instructions in `task`.

        Returns:
            What the model wrote. It is empty if the reply is malformed, and None if the endpoint
            refuses this text.

        Raises:
            AnchorlensError: If the endpoint fails whatever it is asked.
        """
        form = self._form
        try:
            response = self._send(task, text, form)
            if _is_web_page(response) and _is_web_page(self._post(*_TEST_REQUEST, form)):
                host = self.client.base_url.host
                raise AnchorlensError(f"{host} is not an OpenAI-compatible endpoint.")
            return _reply_text(response.content)
        except openai.APIStatusError as error:
            status = error.status_code
            if error.code in _FILTER_CODES:
                return None
            # After a server error the retries are spent, so the test request gets none.
            if (status in _REJECTIONS or status >= 500) and self._find_form(status < 500):
                return None if self._form == form else self.ask(task, text)
            raise self._error(status) from None
        except openai.OpenAIError:
            raise self._error(None) from None

    def _send(self, task: str, text: str, form: _Form) -> Any:
        """A busy server gets all the retries. A wrong address gets only the quick ones."""
        try:
            return self._post(task, text, form, min(self._retries, _QUICK_RETRIES))
        except (openai.RateLimitError, openai.InternalServerError):
            if self._retries <= _QUICK_RETRIES:
                raise
            return self._post(task, text, form, self._retries - _QUICK_RETRIES - 1)

    def _post(self, task: str, text: str, form: _Form, retries: int = 0) -> Any:
        has_temperature, has_system = form
        turns = {"system": task, "user": text} if has_system else {"user": f"{task}\n\n{text}"}
        request: dict[str, Any] = {"temperature": 0} if has_temperature else {}
        request["messages"] = [{"role": role, "content": said} for role, said in turns.items()]
        chat = self.client.with_options(max_retries=retries).chat
        return chat.completions.with_raw_response.create(model=self._model, **request)

    def _find_form(self, retry: bool) -> bool:
        """Move on to the first form in which the test request succeeds, if there is one."""
        send = self._send if retry else self._post
        with self._lock:
            for form in _FORMS[_FORMS.index(self._form) :]:
                try:
                    send(*_TEST_REQUEST, form)
                except (openai.BadRequestError, openai.UnprocessableEntityError):
                    continue
                except openai.OpenAIError:
                    return False
                self._form = form
                return True
        return False

    def _error(self, status: int | None) -> AnchorlensError:
        # The server's own words are left out, since some repeat the key that they refused.
        cause = f"status {status}" if status else "no reply"
        return AnchorlensError(
            f"The judge {self._model!r} at {self.client.base_url.host} failed ({cause}). "
            f"{_advice(status)} The replies so far are cached."
        )


def _advice(status: int | None) -> str:
    if status is None:
        return "Check the address and the connection."
    if status in (401, 403):
        return "Check the key in the variable that api_key_env (--judge-key-env) names."
    if status in (402, 429):
        return "Its rate limit or quota is used up. Check the account, or try again later."
    if status >= 500:
        return "The server kept failing. Try again later."
    return "Check the address and the model's name."


def _is_web_page(response: Any) -> bool:
    return response.headers.get("content-type", "").startswith("text/html")


def _reply_text(body: bytes) -> str | None:
    try:
        choice = json.loads(body)["choices"][0]
        message = choice.get("message") or {}
        if choice.get("finish_reason") == "content_filter" or message.get("refusal"):
            return None
        content = message["content"]
        if isinstance(content, list):
            content = "".join(part["text"] for part in content if part["type"] == "text")
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return ""
    return content if isinstance(content, str) else ""
