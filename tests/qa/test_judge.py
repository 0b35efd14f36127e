import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from huggingface_hub import get_session
from openai import _base_client

import anchorlens as al
from anchorlens import AnchorlensError, qa
from anchorlens.qa.annotation import mark_questions, mark_responses
from anchorlens.qa.loading.exclusions import MAX_PASSAGE_CHARACTERS
from tests.study import toy

QUESTION, RESPONSE = "What is the capital of Peru?", "It is old Lima."
VERDICT = '{"subject": ["Peru"], "answer": "Lima", "correct": true}'


def completion(content, **choice):
    return json.dumps({"choices": [{"message": {"content": content}, **choice}]})


def error(status, code=None):
    return status, json.dumps({"error": {"message": "No.", "code": code}})


class Endpoint(BaseHTTPRequestHandler):
    """Sends what the server's `special` returns for a request, or else its `reply`."""

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.seen.append((self.headers["Authorization"], body["messages"][-1]["content"]))
        status, reply = server.special(body) or (server.status, completion(server.reply))
        self.send_response(status)
        self.send_header("Content-Type", "text/html" if "<html" in reply else "application/json")
        self.send_header("Content-Length", str(len(reply.encode())))
        self.end_headers()
        self.wfile.write(reply.encode())

    def log_message(self, *args):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Endpoint) as server:
        server.seen, server.reply, server.status = [], VERDICT, 200
        server.special = lambda body: None
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    """The seconds of each back-off, which is recorded instead of slept."""
    waits = []
    clock = SimpleNamespace(**vars(_base_client.time) | {"sleep": waits.append})
    monkeypatch.setattr(_base_client, "time", clock)
    return waits


@pytest.fixture(autouse=True)
def _no_certificates(monkeypatch, tmp_path):
    """The server speaks plain HTTP, and loading certificates is most of the cost of a client."""
    get_session()  # The hub's client is made once for all tests, and it does need them.
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path))


def marked(judge, *changes):
    """Rows that the rules grade wrong, each with its changes, after spans and grades."""
    usual = {"question": QUESTION, "response": "It is Lima.", "aliases": ["City of Kings"]}
    rows = [usual | change for change in changes or [{}]]
    return mark_responses(mark_questions(rows, judge), judge)


@pytest.fixture
def judge(server, tmp_path):
    return qa.Judge("small", server.url, tmp_path)


def test_the_judge_marks_and_grades_and_finds_spans_blind(server, judge):
    verdict = {
        "subject": ["capital of Peru"],
        "relation": [],
        "answer": "old Lima",
        "correct": True,
    }
    server.reply = f'<think>{{"correct": false}}</think>```json\n{json.dumps(verdict)}\n```'
    (row,) = marked(judge, {"response": RESPONSE})
    assert (row["subject"], row["answer_span"], row["correct"]) == (
        "capital of Peru",
        [6, 14],
        True,
    )
    assert ["Kings" in text for _, text in server.seen] == [False, False, True]


def test_nothing_is_asked_twice(server, judge, tmp_path):
    server.reply = '{"correct": true}'
    assert judge.grade(["a", "a"], [["b"]] * 2, ["q"] * 2) == [True, True]
    assert qa.Judge("small", server.url, tmp_path).grade(["a"], [["b"]], ["q"]) == [True]
    assert len(server.seen) == 1
    qa.Judge("large", server.url, tmp_path).grade(["a"], [["b"]], ["q"])
    assert len(server.seen) == 2


@pytest.mark.parametrize(
    "reply", ["Hm.", '{"subject": ["Chile"], "answer": "Li", "correct": "no"}']
)
def test_rules_decide_where_a_reply_is_unusable(server, judge, caplog, reply):
    server.reply = reply
    assert judge.question_spans([QUESTION]) == qa.question_spans([QUESTION])
    assert judge.answer_spans([QUESTION], ["It is Lima."]) == [(6, 10)]
    assert judge.grade([RESPONSE], [["Lima"]], [QUESTION]) == [True]
    assert caplog.text.count("1 of the judge's 1 replies") == 3


def test_another_server_gets_only_the_key_named_for_it(server, judge, monkeypatch, tmp_path):
    monkeypatch.setenv("OPENAI_API_KEY", "made-up-one")
    monkeypatch.setenv("OTHER_KEY", "made-up-two")
    judge.question_spans(["Who?"])
    qa.Judge("small", server.url, tmp_path, api_key_env="OTHER_KEY").question_spans(["Why?"])
    assert [key for key, _ in server.seen] == ["Bearer none", "Bearer made-up-two"]


@pytest.mark.parametrize(
    ("status", "advice"),
    [(400, "model's name"), (401, "key"), (403, "key"), (404, "address"), (429, "rate limit"),
     (500, "server kept failing"), (503, "server kept failing")],
)  # fmt: skip
def test_a_failure_names_its_status_and_is_not_cached(server, judge, tmp_path, status, advice):
    server.status = status
    with pytest.raises(AnchorlensError, match=rf"0\.0\.1 failed \(status {status}\).*{advice}"):
        judge.question_spans([QUESTION])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "rejects",
    [
        lambda body: "temperature" in body,
        lambda body: body["messages"][0]["role"] == "system",
        lambda body: "temperature" in body or body["messages"][0]["role"] == "system",
    ],
    ids=["temperature", "system message", "both"],
)
def test_a_model_that_takes_no_temperature_or_system_message_works(server, judge, rejects):
    server.special = lambda body: rejects(body) and error(400)
    rows = marked(judge, *({"response": f"Lima, {n} times."} for n in range(12)))
    assert {(row["correct"], row["graded_by"]) for row in rows} == {(True, "judge")}


@pytest.mark.parametrize("status", [429, 500, 503])
def test_a_server_that_is_busy_for_a_minute_is_waited_for(server, judge, waits, status):
    server.special = lambda body: sum(waits) < 60 and error(status)
    assert judge.grade(["a"], [["b"]], ["q"]) == [True]
    assert 60 < sum(waits) < 70


def test_a_server_that_is_gone_is_reported_within_seconds(server, judge, waits):
    server.shutdown()
    server.server_close()
    with pytest.raises(AnchorlensError, match=r"no reply.*address"):
        judge.question_spans([QUESTION])
    assert sum(waits) < 2


@pytest.mark.parametrize("where", ["question", "response", "aliases"])
@pytest.mark.parametrize(
    "refusal",
    [
        error(400, "content_filter"),
        error(400, "context_length_exceeded"),
        error(403),
        error(500),
        (200, completion(None, finish_reason="content_filter")),
        (200, json.dumps({"choices": [{"message": {"content": None, "refusal": "No."}}]})),
    ],
)
def test_a_refused_row_is_excluded_and_the_others_are_graded(server, judge, refusal, where):
    server.special = lambda body: "Taboo" in str(body) and refusal
    taboo = {"question": "Where is Taboo in Peru?", "response": "Taboo", "aliases": ["Taboo"]}
    refused, other = marked(judge, {where: taboo[where]}, {})
    assert (refused["excluded"], refused["graded_by"]) == ("refused by the judge", None)
    assert (other["excluded"], other["correct"], other["graded_by"]) == (None, True, "judge")


@pytest.mark.parametrize(
    "body",
    [
        *("", completion(VERDICT)[:30], "null", "[]", "{}", '{"choices": []}', '{"choices": [7]}'),
        *('{"choices": [{"message": null}]}', '{"error": {"message": "Busy."}}'),
        *map(completion, ["", None, 7, {"a": 1}, [], ["a"], [{"type": "text"}], VERDICT[:-5]]),
    ],
)
def test_an_unusable_reply_is_left_to_the_rules_and_asked_for_again(server, judge, tmp_path, body):
    server.special = lambda _: (200, body)
    (row,) = marked(judge)
    assert (row["excluded"], row["correct"], row["graded_by"]) == (None, False, "rules")
    assert not list(tmp_path.iterdir())
    server.special = lambda _: None
    assert marked(judge)[0]["graded_by"] == "judge"


def test_content_in_parts_is_read_without_its_thought(server, judge):
    thought = {"type": "thinking", "thinking": '{"correct": false}'}
    server.reply = [{"type": "text", "text": VERDICT}, thought]
    assert marked(judge)[0]["correct"] is True


def test_a_web_page_is_not_taken_for_a_judge(server, judge):
    server.special = lambda body: (200, "<html>Welcome</html>")
    with pytest.raises(AnchorlensError, match="not an OpenAI-compatible endpoint"):
        marked(judge)


@pytest.mark.parametrize("content", [b"", b"\xff\xfe"])
def test_an_unusable_reply_in_the_cache_is_asked_for_again(judge, tmp_path, content):
    marked(judge)
    for path in tmp_path.iterdir():
        path.write_bytes(content)
    assert marked(judge)[0]["graded_by"] == "judge"


def test_a_cache_that_cannot_be_written_is_named(server, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(AnchorlensError, match="Could not cache"):
        marked(qa.Judge("small", server.url, tmp_path / "file"))


def test_marking_leaves_the_given_rows_as_they_were():
    given = {"question": QUESTION, "response": "Lima", "aliases": ["Lima"]}
    rows = [dict(given)]
    assert mark_questions(rows)[0]["subject"] == "Peru"
    assert mark_responses(rows)[0]["correct"]
    assert rows == [given]


def test_a_judge_without_its_client_says_what_to_install(judge, monkeypatch):
    monkeypatch.setitem(sys.modules, "openai", None)
    monkeypatch.delitem(sys.modules, "anchorlens.qa.endpoint", raising=False)
    with pytest.raises(AnchorlensError, match="pip install openai"):
        judge.question_spans([QUESTION])


def test_each_row_says_who_graded_it():
    rows = marked(None, {}, {"correct": True}, {"aliases": []}, {"response": "I don't know."})
    assert [row["graded_by"] for row in rows] == ["rules", "data", None, None]


def test_the_passage_is_sent_only_for_the_grade(server, judge):
    marked(judge, {"context": "Pizarro founded it."})
    assert ["Pizarro" in text for _, text in server.seen] == [False, False, True]


def test_a_passage_over_the_limit_excludes_its_row():
    rows = marked(None, *({"context": "a" * (MAX_PASSAGE_CHARACTERS + n)} for n in (0, 1)))
    assert [row["excluded"] for row in rows] == [None, "passage too long"]


def test_a_study_counts_refused_rows_and_keeps_no_address(server, model, tmp_path, monkeypatch):
    def reply(body):
        asked = json.loads(body["messages"][-1]["content"])
        if "Ban0" in asked["question"]:
            return error(400, "content_filter")
        verdict = {"answer": asked["response"], "correct": asked["response"] < "O"}
        return 200, completion(json.dumps(verdict))

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    server.special, url = reply, server.url.replace("//", "//me:made-up@")
    settings = {"out": tmp_path / "run", "judge": "wise", "judge_url": url, **toy.BARE}
    study = al.run_study(model, toy.with_responses(40), **settings)
    graded = study.examples[study.examples["excluded"].isna()]
    assert graded["correct"].tolist() == (graded["response"] < "O").tolist()
    assert study.info["excluded"] == {"refused by the judge": 1}
    written = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(b"made-up" in content for content in written)
