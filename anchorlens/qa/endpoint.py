"""Requests to an OpenAI-compatible chat endpoint. The `openai` client does the retries."""

import json
import threading
from typing import Any, NamedTuple

from anchorlens.errors import AnchorlensError

# Statuses that one request's text can cause, as a content filter or a length limit does.
_REJECTIONS = (400, 403, 413, 422, 451)
_FILTER_CODES = ("content_filter", "content_policy_violation")
# Sent after a failure, to tell a request that the endpoint rejects from an endpoint that fails.
_HARMLESS = ("Reply with one word.", "Hello.")


class Reply(NamedTuple):
    """What the model wrote, which is empty if the reply was malformed or a refusal."""

    text: str = ""
    refused: bool = False


class _Form(NamedTuple):
    """What a request may hold. Some models take no temperature, and some no system message."""

    temperature: bool
    system: bool


_FORMS = (_Form(True, True), _Form(False, True), _Form(True, False), _Form(False, False))


class Endpoint:
    """One model at one address. Several threads may ask at once."""

    def __init__(self, model: str, base_url: str | None, api_key: str, retries: int) -> None:
        try:
            import openai
        except ImportError:
            raise AnchorlensError("A judge needs: pip install openai") from None
        self.client = openai.OpenAI(base_url=base_url, api_key=api_key, timeout=120)
        self._model, self._retries = model, retries
        self._form, self._lock = _FORMS[0], threading.Lock()

    def ask(self, task: str, text: str) -> Reply:
        """The reply to `text` under the instructions in `task`.

        Raises:
            AnchorlensError: If the endpoint fails whatever it is asked.
        """
        import openai

        form = self._form
        try:
            response = self._send(task, text, form)
            if _is_page(response) and _is_page(self._post(*_HARMLESS, form)):
                host = self.client.base_url.host
                raise AnchorlensError(f"{host} is not an OpenAI-compatible endpoint.")
            return _read(response.content)
        except openai.APIStatusError as error:
            status = error.status_code
            if error.code in _FILTER_CODES:
                return Reply(refused=True)
            # After a server error the retries are spent, so the harmless request gets none.
            if (status in _REJECTIONS or status >= 500) and self._find_form(status < 500):
                return Reply(refused=True) if self._form == form else self.ask(task, text)
            raise self._failure(status) from None
        except openai.OpenAIError:
            raise self._failure(None) from None

    def _send(self, task: str, text: str, form: _Form) -> Any:
        """A busy server gets all the retries. A wrong address gets only the client's usual two."""
        import openai

        try:
            return self._post(task, text, form, min(self._retries, 2))
        except (openai.RateLimitError, openai.InternalServerError):
            if self._retries <= 2:
                raise
            return self._post(task, text, form, self._retries - 3)

    def _post(self, task: str, text: str, form: _Form, retries: int = 0) -> Any:
        turns = {"system": task, "user": text} if form.system else {"user": f"{task}\n\n{text}"}
        request: dict[str, Any] = {"temperature": 0} if form.temperature else {}
        request["messages"] = [{"role": role, "content": said} for role, said in turns.items()]
        chat = self.client.with_options(max_retries=retries).chat
        return chat.completions.with_raw_response.create(model=self._model, **request)

    def _find_form(self, patient: bool) -> bool:
        """Move on to the first form in which a harmless request succeeds, if there is one."""
        import openai

        send = self._send if patient else self._post
        with self._lock:
            for form in _FORMS[_FORMS.index(self._form) :]:
                try:
                    send(*_HARMLESS, form)
                except (openai.BadRequestError, openai.UnprocessableEntityError):
                    continue
                except openai.OpenAIError:
                    return False
                self._form = form
                return True
        return False

    def _failure(self, status: int | None) -> AnchorlensError:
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


def _is_page(response: Any) -> bool:
    return response.headers.get("content-type", "").startswith("text/html")


def _read(body: bytes) -> Reply:
    try:
        choice = json.loads(body)["choices"][0]
        message = choice.get("message") or {}
        if choice.get("finish_reason") == "content_filter" or message.get("refusal"):
            return Reply(refused=True)
        content = message["content"]
        if isinstance(content, list):
            content = "".join(part["text"] for part in content if part["type"] == "text")
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return Reply()
    return Reply(content if isinstance(content, str) else "")
