"""Engines that are already running, on a real model."""

import contextlib
import os
import re
import signal
import subprocess
import sys

import pytest

from models_servers.vllm_model.app import VllmConfig
from tests.support.models import SMOL, Reference, engine_fields
from tests.support.project import free_port, mesh, request, wait_for
from tests.support.tracing import Traced, push
from tests.support.upstream import HANG_UP, Upstream, error

pytestmark = pytest.mark.engines
ASK = [{"role": "user", "content": "Name three fruits."}]


@contextlib.contextmanager
def real_engine(engine, log):
    def answers():
        assert process.poll() is None, log.read_text()
        with contextlib.suppress(ConnectionError):
            return request(f"{url}/health").status == 200

    fields, port = engine_fields(engine), free_port()
    start = ["sglang.launch_server", "--model-path"] if engine == "sglang" else ["vllm.entrypoints.cli.main", "serve"]
    command = [
        fields["engine_python"],
        "-m",
        *start,
        SMOL,
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        *fields["engine_args"],
    ]
    env, url = os.environ | fields["engine_env"] | {"VLLM_SERVER_DEV_MODE": "1"}, f"http://127.0.0.1:{port}"
    # vLLM describes itself only if it finds pip or uv.
    env["PATH"] += f":{os.path.dirname(sys.executable)}"
    with log.open("w") as file:
        process = subprocess.Popen(command, env=env, stdout=file, stderr=file, start_new_session=True)
    try:
        wait_for(answers, 600)
        yield url
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "engine", [pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("sglang", "vllm")]
)
def test_a_real_model_with_one_engine_dead(project, engine):
    def assert_exact(temperature):
        traced = Traced(running.url("model"))
        traced.chat(ASK, max_tokens=8, temperature=temperature)
        [exchange] = traced.trace().exchanges
        expected = reference.logprobs(exchange.added_ids, exchange.sampled_ids, temperature)
        assert exchange.logprobs == pytest.approx(expected, abs=1e-3)

    reference = Reference(SMOL)
    with real_engine(engine, project.folder / "engine.log") as url:
        fields = {"model_name": SMOL, "tokenizer": SMOL, "base_url": [f"http://127.0.0.1:{free_port()}", f"{url}/v1"]}
        plain = {"responses_api_models": {"vllm_model": {"model_name": SMOL, "base_url": url}}}
        running = project.start_mesh(mesh({f"{engine}_model": fields}, plain=plain))
        reply = request(
            f"{running.url('plain')}/v1/responses", {"input": "What is the capital of France?", "temperature": 0}
        )
        assert "Paris" in reply.json["output"][0]["content"][0]["text"]
        assert request(f"{running.url('model')}/weights").json["abilities"]["dtype"] == "float32"
        # This vLLM was started without the flag that puts temperature into its log-probs.
        temperatures = (1, 0.5) if engine == "sglang" else (1, 1)
        for temperature in temperatures:
            assert_exact(temperature)
        if engine == "vllm":
            refusal = request(
                f"{Traced(running.url('model')).base}/chat/completions", {"messages": ASK, "temperature": 0.5}
            )
            assert "--logprobs-mode processed_logprobs" in refusal.text
        reference.save_changed(project.folder / "new", 1)
        push(running.url("model"), project.folder / "new", 1)
        for temperature in temperatures:
            assert_exact(temperature)


def sglang_replies(logprobs):
    """The documented replies of SGLang, for faults that the real one does not have on demand."""

    def behave(seen):
        if seen.path == "/v1/models":
            return 200, {"data": [{"id": SMOL, "max_model_len": 256}]}, {}
        meta = {"finish_reason": {"type": "stop"}, "weight_version": "default"}
        meta["output_token_logprobs"] = [[logprob, id, None] for logprob, id in zip(logprobs, (5, 6, 2), strict=True)]
        return 200, {"output_ids": [5, 6, 2], "meta_info": meta}, {}

    return behave


def test_a_null_logprob_fails_the_rollout_and_names_the_engine(project, upstream):
    upstream.behave = sglang_replies([-0.3, None, -1.1])
    model = {"sglang_model": {"model_name": SMOL, "base_url": upstream.origin, "max_retries": 0}}
    running = project.start_mesh(mesh(model))
    reply = request(f"{running.url('agent')}/run?episode=true", {"responses_create_params": {"input": "a"}}).json
    assert "reward" not in reply
    assert re.search(rf"SGLang at {upstream.origin}.*output_token_logprobs", reply["error"]["message"])
    traced = Traced(running.url("model"))
    assert request(f"{traced.base}/completions", {"prompt": "a"}).status == 502
    assert traced.trace().fault.type == "upstream_bad_reply"


def test_a_rollout_keeps_to_one_engine_until_that_one_dies(project, upstream):
    def ask(rollout):
        before = len(upstream.seen)
        reply = request(f"{running.url('model')}/v1/responses", {"input": "a"}, {"X-Rollout-Id": f"run.{rollout}"})
        assert reply.status == 200
        return len(upstream.seen) > before

    with Upstream() as other:
        model = {"vllm_model": {"model": "no-such-tokenizer", "base_url": [upstream.origin, other.origin]}}
        running = project.start_mesh(mesh(model))
        homes = [ask(rollout) for rollout in range(12)]
        assert set(homes) == {True, False}
        assert [ask(rollout) for rollout in range(12)] == homes
        other.behave, before = lambda seen: HANG_UP, len(other.seen)
        assert all(ask(rollout) for rollout in range(12))
        assert len(other.seen) == before + 1


def test_an_engine_that_serves_another_model_is_refused(project, upstream):
    upstream.behave = lambda seen: (200, {"data": [{"id": "other", "max_model_len": 9}]}, {})
    with Upstream() as right:
        right.behave, urls = sglang_replies([]), [right.origin, upstream.origin]
        project.write("mesh.yaml", mesh({"sglang_model": {"model_name": SMOL, "base_url": urls}}))
        project.prompts(1)
        assert f"does not serve '{SMOL}'" in project.collect(status=2).stderr


class ScriptedVllm:
    """The documented replies of vLLM, which dies at a request that follows a failed reload."""

    def __init__(self, replies):
        self.label, self.loaded, self.replies = "default", SMOL, replies

    def __call__(self, seen):
        reply = {"success": True, "weight_version": self.label, "data": [{"id": SMOL, "max_model_len": 256}]}
        reply["is_sleeping"] = False
        if seen.path == "/update_weight_version":
            self.label = seen.body["new_version"]
        elif seen.path == "/collective_rpc":
            self.loaded = seen.body["kwargs"]["weights_path"]
            return (200, {}, {}) if self.loaded == SMOL else error(500)
        elif seen.path == "/v1/completions":
            assert self.loaded == SMOL
            ids = self.replies.pop(0)
            scored = {"token_ids": ids, "logprobs": {"token_logprobs": [-1] * len(ids)}, "finish_reason": "stop"}
            reply = {"choices": [scored]}
        return 200, reply, {}


def test_an_engine_with_unknown_weights_is_repaired_or_refused_and_equal_replies_are_told_apart(
    project, upstream, tokenizer
):
    from huggingface_hub import snapshot_download

    thoughts = [[*tokenizer.encode(f"<think>{plan}</think>Four"), 2] for plan in ("one", "two")]
    engine = upstream.behave = ScriptedVllm([*thoughts, [5, 2], [5, 2]])
    fields = {"model_name": SMOL, "tokenizer": SMOL, "base_url": upstream.origin, "max_retries": 0}
    url = project.start_mesh(mesh({"vllm_model": fields})).url("model")
    engine.label, traced = "7-0123456789ab", Traced(url)
    assert "from another run" in request(f"{url}/v1/completions", {"prompt": "a"}).text
    folder = snapshot_download(SMOL, allow_patterns=["model.safetensors"])
    assert request(f"{url}/weights", {"version": 1, "path": folder}).status == 502

    first, _ = (traced.chat(ASK).choices[0].message.model_dump(exclude_none=True) for _ in range(2))
    traced.chat([*ASK, first, *ASK])
    traced.chat([*ASK, {"role": "assistant", "content": "Four"}, *ASK])
    assert [exchange.parent for exchange in traced.trace().exchanges] == [None, None, 0, None]
    assert engine.label == "default"


def test_a_vllm_that_keeps_completions_serves_an_editor_that_sets_top_p(project, upstream):
    # A log-prob of 0 for the only candidate shows that they are from after top_p.
    scored = {"token_ids": [2], "logprobs": {"token_logprobs": [0]}, "finish_reason": "stop"}
    upstream.behave = lambda seen: (200, {"data": [{"id": SMOL, "max_model_len": 256}], "choices": [scored]}, {})
    fields = {"model_name": SMOL, "tokenizer": SMOL, "base_url": upstream.origin, "keep_completions": 1}
    url = project.start_mesh(mesh({"vllm_model": fields})).url("model")
    reply = request(f"{url}/v1/responses", {"input": "a", "top_p": 0.9})
    assert reply.status == 200, reply.text
    assert request(f"{url}/kept_completion", {"id": reply.json["id"]}).json["exchange"]["top_p"] == 0.9
    assert "from before top_p" in request(f"{Traced(url).base}/completions", {"prompt": "a", "top_p": 0.9}).text


@pytest.mark.parametrize("field", [{"keep_completions": 1}, {"fim_template": "{prefix}{suffix}"}])
def test_a_plain_vllm_refuses_what_needs_tokens(field):
    with pytest.raises(ValueError, match="needs `tokenizer`"):
        VllmConfig(model_name="m", base_url="http://localhost:1", **field)
