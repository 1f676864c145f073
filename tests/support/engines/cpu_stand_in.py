"""Stands in for the interpreter of SGLang, and starts in a moment. It samples from a Llama's real weights, with NumPy.

As in SGLang, a front end serves HTTP, a child process does one thing at a time, and the front end ends when that dies.
While the folder STAND_IN_HOLDS has a file ROUTE_PORT, that route's work goes on and on, and ROUTE_PORT.reached appears.
With a file version_N_PORT, nothing is held, and its .reached appears when a reply is begun with those weights.
"""

import json
import multiprocessing
import os
import re
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy
from safetensors.numpy import load_file

ARGUMENTS = sys.argv[1:]
KEY = os.environ.get("ROLLMESH_ENGINE_KEY")


def flag(name):
    return ARGUMENTS[ARGUMENTS.index(name) + 1]


def is_held(route):
    hold = Path(os.environ["STAND_IN_HOLDS"], f"{route}_{flag('--port')}")
    if found := hold.exists():
        hold.with_suffix(".reached").touch()
        time.sleep(0.01)
    return found


def next_logits(config, weights, ids):
    width = config["head_dim"]
    angles = numpy.outer(
        range(len(ids)), config["rope_parameters"]["rope_theta"] ** -(numpy.arange(0, width, 2) / width)
    )

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T

    def norm(x, name):
        return x / numpy.sqrt((x * x).mean(-1, keepdims=True) + config["rms_norm_eps"]) * weights[f"{name}.weight"]

    def heads(x, name):
        split = linear(x, name).reshape(len(ids), -1, width).swapaxes(0, 1)
        return split.repeat(config["num_attention_heads"] // len(split), 0)

    def as_turned(x):
        return (x[..., : width // 2] + 1j * x[..., width // 2 :]) * numpy.exp(1j * angles)

    hidden = weights["model.embed_tokens.weight"][ids]
    for layer in (f"model.layers.{number}" for number in range(config["num_hidden_layers"])):
        normed = norm(hidden, f"{layer}.input_layernorm")
        query, key, value = (heads(normed, f"{layer}.self_attn.{name}_proj") for name in "qkv")
        scores = numpy.tril(numpy.exp((as_turned(query) @ as_turned(key).conj().swapaxes(1, 2)).real / width**0.5))
        mixed = (scores / scores.sum(-1, keepdims=True) @ value).swapaxes(0, 1).reshape(len(ids), -1)
        hidden = hidden + linear(mixed, f"{layer}.self_attn.o_proj")
        normed = norm(hidden, f"{layer}.post_attention_layernorm")
        gate, up = (linear(normed, f"{layer}.mlp.{name}_proj") for name in ("gate", "up"))
        hidden = hidden + linear(gate / (1 + numpy.exp(-gate)) * up, f"{layer}.mlp.down_proj")
    return linear(norm(hidden[-1], "model.norm"), "lm_head")


class Scheduler:
    """Each public method but `step` is the route of its name."""

    def __init__(self, folder):
        self._config = json.loads(Path(folder, "config.json").read_text())
        self._weights, self._groups = {}, {}
        self.update_weights_from_disk(folder)

    def step(self, ids, temperature):
        logits = next_logits(self._config, self._weights, ids) / (temperature or 1)
        logprobs = logits - numpy.logaddexp.reduce(logits)
        noise = numpy.random.default_rng().gumbel(size=len(logits)) if temperature else 0
        id = int((logprobs + noise).argmax())
        return {"scored": [float(logprobs[id]), id, None]}

    def server_info(self):
        return {"device": "cpu", "dtype": "float32", "tp_size": 1, "enable_memory_saver": False}

    def flush_cache(self):
        return {}

    begin_weight_update = end_weight_update = flush_cache

    def update_weights_from_disk(self, model_path, **_):
        for file in Path(model_path).glob("*.safetensors"):
            self._weights |= load_file(file)

    def init_weights_update_group(self, master_address, master_port, rank_offset, world_size, group_name, backend):
        import torch.distributed as dist

        store = dist.TCPStore(master_address, master_port)
        for prefix in (group_name, f"{group_name}/", "cpu/"):
            store = dist.PrefixStore(prefix, store)
        self._groups[group_name] = dist.ProcessGroupGloo(store, rank_offset, world_size)

    def update_weights_from_distributed(self, names, dtypes, shapes, group_name):
        import torch

        for name, shape in zip(names, shapes, strict=True):
            self._groups[group_name].broadcast(tensor := torch.empty(shape), 0).wait()
            self._weights[name] = tensor.numpy()

    def destroy_weights_update_group(self, group_name):
        del self._groups[group_name]


def schedule(line):
    scheduler = Scheduler(flag("--model-path"))
    while True:
        route, body = line.recv()
        while is_held(route):
            pass
        try:
            line.send(getattr(scheduler, route)(**body))
        except (RuntimeError, KeyError) as error:
            line.send({"success": False, "message": str(error)})


class FrontEnd:
    """Each public method is the route of its name. Any other route goes to the scheduler."""

    def __init__(self, line):
        self._line, self._lock = line, threading.Lock()
        self._label, self._aborts = "default", 0

    def __getattr__(self, route):
        def ask_scheduler(**body):
            with self._lock:
                self._line.send((route, body))
                return self._line.recv()

        return ask_scheduler

    def health(self):
        return {}

    def v1_models(self):
        return {"data": [{"id": flag("--model-path"), "max_model_len": 256}]}

    def model_info(self):
        return {"weight_version": self._label}

    def update_weight_version(self, new_version):
        self._label = new_version

    def abort_request(self, abort_all):
        self._aborts += 1

    def generate(self, input_ids, sampling_params, **_):
        is_held("version_" + re.match(r"\d*", self._label)[0])
        ids, scored, aborts, finish = [], [], self._aborts, None
        while not finish:
            token = self.step(ids=input_ids + ids, temperature=sampling_params["temperature"])["scored"]
            if aborts != self._aborts:
                finish = "abort"
            elif not is_held("generate"):
                ids.append(token[1])
                scored.append(token)
                is_full = len(ids) == sampling_params["max_new_tokens"]
                finish = "stop" if token[1] in sampling_params["stop_token_ids"] else "length" if is_full else None
        meta = {"finish_reason": {"type": finish}, "output_token_logprobs": scored, **self.model_info()}
        return {"output_ids": ids, "meta_info": meta}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        if KEY and self.path != "/health" and self.headers["Authorization"] != f"Bearer {KEY}":
            self.send_error(401)
            return
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        reply = {"success": True} | (getattr(self.server.front_end, self.path[1:].replace("/", "_"))(**body) or {})
        self.send_response(200 if reply["success"] else 400)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def handle_error(self, *arguments):
        if not isinstance(sys.exception(), ConnectionError | EOFError):
            super().handle_error(*arguments)


def main():
    ours, theirs = multiprocessing.Pipe()
    scheduler = multiprocessing.get_context("fork").Process(target=schedule, args=(theirs,))
    scheduler.start()
    server = Server((flag("--host"), int(flag("--port"))), Handler)
    server.front_end = FrontEnd(ours)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    scheduler.join()
    sys.exit(1)


main()
