import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from anchorlens import AnchorlensError, qa
from anchorlens.qa.annotation import mark_questions, mark_responses

QUESTION, RESPONSE = "What is the capital of Peru?", "It is old Lima."


class Endpoint(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append((self.headers["Authorization"], body["messages"][1]["content"]))
        reply = json.dumps({"choices": [{"message": {"content": self.server.reply}}]}).encode()
        self.send_response(self.server.status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, *args):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Endpoint) as server:
        server.seen, server.reply, server.status = [], "", 200
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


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
    row = {"question": QUESTION, "response": RESPONSE, "aliases": ["City of Kings"]}
    mark_questions([row], judge)
    mark_responses([row], judge)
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


def test_a_refusal_is_explained_and_not_cached(server, judge, tmp_path):
    server.status = 401
    with pytest.raises(AnchorlensError, match=r"127\.0\.0\.1 failed \(status 401\)"):
        judge.question_spans([QUESTION])
    assert not list(tmp_path.iterdir())
