"""A stand-in for Thinking Machines' service, with the replies that its SDK documents. It really trains, with peft."""

import copy
import json
import secrets
import threading
import time

import numpy as np
import peft
import torch
import transformers

from tests.support.tinker import KEY, Loopback
from tinker.proto import tinker_public_pb2 as pb

WINDOW = 128


class Refused(Exception):
    """Its arguments are a status and a message."""


class Trained:
    def __init__(self, network):
        self.network = network
        self.weights = [weight for weight in network.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.AdamW(self.weights)
        self.request_ids = {}
        self.waiting = {}
        self.next_seq_id = 1


class FakeTinker(Loopback):
    dialect = "standard"

    def __init__(self, model):
        self.model = str(model)
        self._base = transformers.AutoModelForCausalLM.from_pretrained(model)
        self._lock = threading.Lock()
        self._results = {}
        self._samplers = {}
        self._models = {}
        self.stored = {}
        self.ttls = {}
        self.routes = []
        # Tests may change these.
        self.failing_route = None
        self.norm_metrics = lambda norm: {"unclipped_grad_l2:mean": norm}
        super().__init__()

    def kept(self):
        return {path.rpartition("/")[2] for path in list(self.stored)}

    def adapter(self, path):
        return peft.get_peft_model_state_dict(self.stored[path].network)

    def answer(self, method, path, headers, data):
        route, *rest = path.removeprefix("/api/v1/").split("/")
        self.routes.append(route)
        try:
            if headers["x-api-key"] != KEY:
                raise Refused(401, f"{headers['x-api-key']} is no key")
            body = data if route == "forward_backward" else json.loads(data or "{}")
            with self._lock:
                reply = getattr(self, f"on_{route}", lambda *_: {})(body, *rest)
        except Refused as refusal:
            status, message = refusal.args
            time.sleep(0.01)
            return status, {"content-type": "application/json"}, json.dumps({"detail": message}).encode()
        if isinstance(reply, dict):
            return 200, {"content-type": "application/json"}, json.dumps(reply).encode()
        return 200, {"content-type": "application/x-protobuf"}, reply.SerializeToString()

    def on_get_server_capabilities(self, _):
        return {"supported_models": [{"model_name": self.model, "max_context_length": WINDOW}]}

    def on_create_session(self, _):
        return {"type": "create_session", "session_id": secrets.token_hex(4)}

    def on_session_heartbeat(self, _):
        return {"type": "session_heartbeat"}

    def on_retrieve_future(self, body):
        if body["request_id"] not in self._results:
            raise Refused(408, "ask again")
        return self._results[body["request_id"]]

    def on_create_model(self, body):
        lora = body["lora_config"]
        assert not lora["train_unembed"]
        layers = ["q_proj", "k_proj", "v_proj", "o_proj"] * lora["train_attn"]
        layers += ["gate_proj", "up_proj", "down_proj"] * lora["train_mlp"]
        torch.manual_seed(lora["seed"])
        config = peft.LoraConfig(r=lora["rank"], lora_alpha=32, target_modules=layers)
        return self._add_model(body, Trained(peft.get_peft_model(copy.deepcopy(self._base), config)))

    def on_load_weights(self, body):
        assert body["optimizer"] and "/weights/" in body["path"]
        return self._add_model(body, _copy_of(self._find(body["path"])))

    def on_get_info(self, body):
        return {"model_id": body["model_id"], "model_data": {"model_name": self.model}}

    def on_forward_backward(self, data):
        call = pb.ForwardBackwardRequest.FromString(data)
        assert call.loss_fn == "cross_entropy"

        def run(model):
            rows = []
            loss = torch.zeros(())
            for datum in call.data:
                ids = np.frombuffer(datum.model_input[0].encoded_text.tokens, np.int32).tolist()
                targets = np.frombuffer(datum.loss_fn_inputs["target_tokens"].dense, np.int64).tolist()
                weights = torch.tensor(np.frombuffer(datum.loss_fn_inputs["weights"].dense, np.float32))
                logprobs = _logprobs(model.network, ids)[range(len(ids)), targets]
                loss = loss - (weights * logprobs).sum()
                rows.append(logprobs.detach().numpy().tobytes())
            if not call.forward_only:
                loss.backward()
            offsets = np.cumsum([0, *map(len, rows)], dtype=np.int64).tobytes()
            tensor = pb.BatchedTensor(data=b"".join(rows), offsets=offsets, dtype=pb.DTYPE_FLOAT32)
            record = pb.ArrayRecord(num_datums=len(rows), fields={"logprobs": tensor})
            return pb.ForwardBackwardOutput(loss_fn_outputs=[record], metrics={"loss:sum": loss.item()})

        return self._in_turn("forward_backward", call.model_id, call.seq_id, run)

    def on_optim_step(self, body):
        adam = body["adam_params"]

        def run(model):
            norm = torch.nn.utils.clip_grad_norm_(model.weights, adam["grad_clip_norm"] or torch.inf).item()
            settings = {"lr": adam["learning_rate"], "betas": (adam["beta1"], adam["beta2"])}
            model.optimizer.param_groups[0].update(settings, eps=adam["eps"], weight_decay=adam["weight_decay"])
            model.optimizer.step()
            model.optimizer.zero_grad()
            return {"metrics": self.norm_metrics(norm)}

        return self._in_turn("optim_step", body["model_id"], body["seq_id"], run)

    def on_save_weights(self, body, kind="weights"):
        def run(model):
            path = f"tinker://{body['model_id']}/{kind}/{body['path']}"
            self.stored[path] = _copy_of(model)
            self.ttls[path] = body.get("ttl_seconds")
            return {"path": path}

        return self._in_turn("save_weights", body["model_id"], body["seq_id"], run)

    def on_save_weights_for_sampler(self, body):
        return self.on_save_weights(body, "sampler_weights")

    def on_training_runs(self, _, model_id, checkpoints, kind, name):
        self._find(path := f"tinker://{model_id}/{kind}/{name}")
        del self.stored[path]
        return {}

    def on_create_sampling_session(self, body):
        if path := body.get("model_path"):
            self._find(path)
        self._samplers[id := secrets.token_hex(4)] = path
        return {"type": "create_sampling_session", "sampling_session_id": id}

    def on_samplers(self, _, id):
        return {"sampler_id": id, "base_model": self.model, "model_path": self._samplers[id]}

    @torch.no_grad()
    def on_asample(self, body):
        path = self._samplers[body["sampling_session_id"]]
        network = self._find(path).network if path else self._base
        params = body["sampling_params"]
        prompt = body["prompt"]["chunks"][0]["tokens"]
        generator = torch.Generator().manual_seed(params.get("seed") or secrets.randbits(31))
        ids, logprobs = [], []
        while len(ids) < params["max_tokens"] and not set(ids) & set(params["stop"]):
            every = _logprobs(network, prompt + ids)[-1]
            chances = (every / (params["temperature"] or 1e-6)).softmax(0)
            ids.append(torch.multinomial(chances, 1, generator=generator).item())
            logprobs.append(every[ids[-1]].item())
        reason = pb.STOP_REASON_STOP if ids[-1] in params["stop"] else pb.STOP_REASON_LENGTH
        arrays = {"tokens": np.int32(ids).tobytes(), "logprobs": np.float32(logprobs).tobytes()}
        response = pb.SampleResponse(sequences=[pb.SampledSequence(stop_reason=reason, **arrays)])
        if body.get("prompt_logprobs"):
            scores = _logprobs(network, prompt)[range(len(prompt) - 1), prompt[1:]].tolist()
            response.prompt_logprobs = np.float32([np.nan, *scores]).tobytes()
        return self._future_of(response) | {"sample_sequence_ids": [secrets.token_hex(4)]}

    def _find(self, path):
        if path not in self.stored:
            raise Refused(404, f"{path} is not found")
        return self.stored[path]

    def _add_model(self, body, model):
        self._models[id := f"{body['session_id']}:train:{body['model_seq_id']}"] = model
        return self._future_of({"model_id": id})

    def _future_of(self, result):
        self._results[id := secrets.token_hex(4)] = result
        return {"request_id": id}

    def _in_turn(self, route, model_id, seq_id, run):
        """A model's calls run once each, in the order of their numbers."""
        model = self._models[model_id]
        if route == self.failing_route:
            return self._future_of({"error": "a worker was lost", "category": "server"})
        if seq_id not in model.request_ids:
            model.request_ids[seq_id] = secrets.token_hex(4)
            model.waiting[seq_id] = run
        while run := model.waiting.pop(model.next_seq_id, None):
            self._results[model.request_ids[model.next_seq_id]] = run(model)
            model.next_seq_id += 1
        return {"request_id": model.request_ids[seq_id]}


def _copy_of(model):
    twin = Trained(copy.deepcopy(model.network))
    twin.optimizer.load_state_dict(copy.deepcopy(model.optimizer.state_dict()))
    return twin


def _logprobs(network, ids):
    return network(input_ids=torch.tensor([ids])).logits[0].log_softmax(1)
