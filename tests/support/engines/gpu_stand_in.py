"""Stands in for the interpreter of SGLang or vLLM on a GPU, where they sleep. It follows their source.

It keeps track of which weights are in memory, and dies where the engine would die or sample nonsense. Each order that
it gets, and what each reply was sampled from, is a line in the file that STAND_IN_LOG names.
"""

import json
import os
import shutil
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

ARGUMENTS = sys.argv[1:]
# SGLang ignores a key when it has several tokenizer processes.
IS_LOCKED = any(word.startswith("rollmesh_engine_key") for word in ARGUMENTS)
KEY = IS_LOCKED and "--tokenizer-worker-num" not in ARGUMENTS and os.environ["ROLLMESH_ENGINE_KEY"]


def flag(name, default=None):
    return ARGUMENTS[ARGUMENTS.index(name) + 1] if name in ARGUMENTS else default


def log(line):
    with open(os.environ["STAND_IN_LOG"], "a") as file:
        print(line, file=file)


class Engine:
    """Each public method is the route of its name."""

    def __init__(self, model):
        self.model, self.weights, self.label = model, model, "default"
        self.adapters, self.asleep = {}, set()

    def health(self):
        return {}

    def v1_models(self):
        adapters = [{"id": name, "max_model_len": None} for name in self.adapters]
        return {"data": [{"id": self.model, "max_model_len": 256}, *adapters]}

    def update_weight_version(self, new_version):
        self.label = new_version

    def load_lora_adapter(self, lora_name, lora_path):
        assert "--enable-lora" in ARGUMENTS
        assert "weights" not in self.asleep
        log(f"load {Path(lora_path).name}")
        self.adapters[lora_name] = lora_path

    def unload_lora_adapter(self, lora_name):
        log(f"unload {Path(self.adapters.pop(lora_name)).name}")

    def _load(self, path):
        assert "weights" not in self.asleep
        log(f"load {Path(path).name}")
        self.weights = path

    def _sample(self, adapter):
        """False if it lacks the adapter."""
        assert self.weights
        assert not self.asleep
        if adapter and adapter not in self.adapters:
            return False
        sources = [self.weights, self.adapters[adapter]] if adapter else [self.weights]
        log("sample " + " with ".join(Path(source).name for source in sources))
        return True


class SGLang(Engine):
    def server_info(self):
        return {
            "device": "cuda",
            "dtype": flag("--dtype", "auto"),
            "tp_size": int(flag("--tp-size", 1)),
            "base_gpu_id": int(flag("--base-gpu-id", 0)),
            "attention_backend": flag("--attention-backend", "fa3"),
            "enable_memory_saver": "--enable-memory-saver" in ARGUMENTS,
            "enable_weights_cpu_backup": "--enable-weights-cpu-backup" in ARGUMENTS,
            "enable_lora": "--enable-lora" in ARGUMENTS,
            "max_lora_rank": int(flag("--max-lora-rank", 0)),
            "lora_target_modules": [word for word in ARGUMENTS if word.endswith("_proj") or word == "all"],
        }

    def model_info(self):
        return {"weight_version": self.label}

    def abort_request(self, abort_all):
        return {}

    def flush_cache(self):
        return {}

    def release_memory_occupation(self):
        assert not self.asleep
        log("sleep")
        self.asleep = {"weights", "kv_cache"}
        if "--enable-weights-cpu-backup" not in ARGUMENTS:
            self.weights = None

    def resume_memory_occupation(self):
        assert self.asleep
        log("wake")
        self.asleep = set()

    def update_weights_from_disk(self, model_path, **_):
        self._load(model_path)

    def generate(self, lora_path, **_):
        meta = {"finish_reason": {"type": "stop"}, "output_token_logprobs": [[-1, 2, None]], **self.model_info()}
        return {"output_ids": [2], "meta_info": meta} if self._sample(lora_path) else 400


class Vllm(Engine):
    paused = False
    v1_load_lora_adapter = Engine.load_lora_adapter
    v1_unload_lora_adapter = Engine.unload_lora_adapter

    def server_info(self, config_format):
        model = {"dtype": "torch.bfloat16", "enable_sleep_mode": "--enable-sleep-mode" in ARGUMENTS}
        config = {"model_config": model, "device_config": {"device": "cuda"}, "lora_config": None}
        return {"vllm_config": config, "vllm_env": {}}

    def weight_info(self):
        return {"weight_version": self.label}

    def abort_requests(self):
        return {}

    def reset_prefix_cache(self):
        return {}

    def pause(self):
        self.paused = True

    def resume(self):
        assert not self.asleep
        self.paused = False

    def is_sleeping(self):
        return {"is_sleeping": self.paused or bool(self.asleep)}

    def sleep(self, level):
        log("sleep")
        self.paused, self.asleep = True, {"weights", "kv_cache"}
        if level == "2":
            self.weights = None

    def wake_up(self, tags=None):
        if "weights" in self.asleep:
            log("wake")
        self.asleep = self.asleep - {tags} if tags else set()
        self.paused = self.paused and bool(self.asleep)

    def collective_rpc(self, method, kwargs):
        assert (method, self.paused) == ("reload_weights", True)
        self._load(kwargs["weights_path"])

    def v1_completions(self, model, **_):
        assert not self.paused
        choice = {"token_ids": [2], "logprobs": {"token_logprobs": [-1]}, "finish_reason": "stop"}
        return {"choices": [choice]} if self._sample(None if model == self.model else model) else 404


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        url = urlsplit(self.path)
        if KEY and url.path != "/health" and self.headers["Authorization"] != f"Bearer {KEY}":
            self.send_error(401)
            return
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        query = {name: values[0] for name, values in parse_qs(url.query).items()}
        reply = getattr(self.server.engine, url.path[1:].replace("/", "_"))(**body, **query)
        refused = isinstance(reply, int)
        self.send_response(reply if refused else 200)
        self.end_headers()
        self.wfile.write(json.dumps({"error": "refused"} if refused else {"success": True, **(reply or {})}).encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass


class Server(HTTPServer):
    def handle_error(self, *_):
        log(f"died of {sys.exception()!r}")
        os._exit(1)


def main():
    if ARGUMENTS[0] == "-c":
        for number in os.environ.get("CUDA_VISIBLE_DEVICES", "0,1,2,3").split(","):
            print(f"GPU-card{number}")
        return
    assert shutil.which("ninja")
    server = Server(("127.0.0.1", int(flag("--port"))), Handler)
    server.engine = SGLang(flag("--model-path")) if "sglang.launch_server" in ARGUMENTS else Vllm(flag("serve"))
    server.serve_forever()


main()
