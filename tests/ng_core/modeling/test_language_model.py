"""What is read from a model's folder or from the Hub, and what is refused."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from ng_core.modeling.source import ModelSource
from ng_core.protocol.errors import UsageError
from tests.support.families import FORMATS, save_description, tokenizer_for


def describe(name, **settings):
    from ng_core.modeling import language_model

    return language_model.describe(ModelSource(str(name), **settings))


@pytest.fixture
def folder(tmp_path):
    return save_description(tmp_path / "model", tokenizer_for(FORMATS["Qwen 3"]))


@pytest.fixture
def hub_statuses(folder, tmp_path, monkeypatch):
    """A Hub on loopback that has `folder` under any name. A file that is named here answers with that status."""
    import huggingface_hub.constants

    statuses = {}

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            name = self.path.rpartition("/")[2]
            file = folder / name
            status = statuses.get(name, 200 if file.is_file() else 404)
            self.body = file.read_bytes() if status == 200 else b""
            self.send_response(status)
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", hashlib.sha256(self.body).hexdigest())
            self.send_header("Content-Length", str(len(self.body)))
            # A test's own 404 is that of a mirror.
            if status == 404 and name not in statuses:
                self.send_header("X-Error-Code", "EntryNotFound")
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(self.body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        files = url + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {"ENDPOINT": url, "HUGGINGFACE_CO_URL_TEMPLATE": files, "HF_HUB_CACHE": str(tmp_path / "cache")}
        for name, value in (settings | {"HF_HUB_OFFLINE": False}).items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        # The client waits between its retries.
        monkeypatch.setattr("time.sleep", lambda seconds: None)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield statuses
        server.shutdown()


def test_a_generation_config_adds_end_tokens_and_may_be_missing(folder):
    without = describe(folder).end_tokens
    (folder / "generation_config.json").write_text('{"eos_token_id": [5, 6]}')
    assert describe(folder).end_tokens == without | {5, 6}


@pytest.mark.parametrize("text", ['{"eos_token_id": [5,', "[]", '{"eos_token_id": "<|im_end|>"}'])
def test_a_malformed_generation_config_is_refused(folder, text):
    (folder / "generation_config.json").write_text(text)
    with pytest.raises(UsageError, match=r"generation_config\.json is malformed"):
        describe(folder)


def test_a_generation_config_that_the_hub_fails_to_send_is_not_taken_for_missing(folder, hub_statuses):
    from ng_core.modeling.language_model import optional_file

    source = ModelSource("someone/model")
    hub_statuses["generation_config.json"] = 503
    with pytest.raises(OSError, match="503"):
        optional_file(source, "generation_config.json")
    hub_statuses["generation_config.json"] = 404
    assert optional_file(source, "generation_config.json") is None
    hub_statuses.clear()
    assert optional_file(source, "generation_config.json") is None
    # By now the cache knows that there is none.
    hub_statuses["generation_config.json"] = 503
    assert optional_file(source, "generation_config.json") is None


OWN_CODE = """
from transformers import LlamaConfig

class OwnConfig(LlamaConfig):
    model_type = "own"
"""


def test_a_models_own_code_runs_only_if_it_is_trusted(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    (folder / "own.py").write_text(OWN_CODE)
    config = {"model_type": "own", "vocab_size": 300, "auto_map": {"AutoConfig": "own.OwnConfig"}}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(UsageError, match="set trust_remote_code: true"):
        describe(folder)
    assert describe(folder, trust_remote_code=True).vocabulary_size == 300
