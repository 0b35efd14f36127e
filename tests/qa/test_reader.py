"""The check for the span model, against a mock of the hub and a cache of the test's own."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from anchorlens import AnchorlensError
from anchorlens.qa.spans.reader import READER, check_reader


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.seen.append(self.path)
        self.send_response(self.server.status)
        self.end_headers()

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.seen, server.status = [], 200
        url = f"http://127.0.0.1:{server.server_port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def cache(folder, *names):
    repository = folder / f"models--{READER.replace('/', '--')}"
    for name, text in {"refs/main": "abc", **{f"snapshots/abc/{n}": "" for n in names}}.items():
        (repository / name).parent.mkdir(parents=True, exist_ok=True)
        (repository / name).write_text(text)


def test_a_model_that_can_be_fetched_is_not_downloaded(hub, tmp_path):
    check_reader()
    assert hub.seen
    assert not list(tmp_path.iterdir())


def test_a_cached_model_needs_no_request(hub, tmp_path):
    cache(tmp_path, "config.json", "tokenizer.json", "model.safetensors")
    check_reader()
    assert not hub.seen


@pytest.mark.parametrize("fault", ["no connection", "offline mode", 403, 404, 503])
def test_missing_weights_that_cannot_be_fetched_are_named(hub, tmp_path, monkeypatch, fault):
    cache(tmp_path, "config.json", "tokenizer.json")
    if fault == "no connection":
        hub.shutdown()
        hub.server_close()
    elif fault == "offline mode":
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    else:
        hub.status = fault
    with pytest.raises(AnchorlensError, match=f"cannot be fetched. Run `hf download {READER}`"):
        check_reader()
