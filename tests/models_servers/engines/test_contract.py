"""One suite for every engine. Its tests share a server, and so run in this order: the weights change half way."""

import asyncio
import contextlib
import json
import math
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jsonschema
import psutil
import pytest

from ng_core.jsontext import dumps
from ng_core.protocol.errors import MeshError
from ng_core.protocol.weights import Abilities
from tests.support.models import QUESTION, TOOLS, WINDOW, Reference, engine_fields, turn_ids
from tests.support.project import Project, alive, free_port, mesh, request, wait_for
from tests.support.tracing import FolderLearner, Traced, broadcast, push, sampled, source_of, with_mesh
from trainer_server.collocation import Collocation
from trainer_server.config import TrainerConfig
from trainer_server.weight_sync.sync import WeightSync

pytestmark = [pytest.mark.engines, pytest.mark.timeout(900)]
ENGINES = [
    "transformers",
    pytest.param("sglang", marks=pytest.mark.sglang),
    pytest.param("vllm", marks=pytest.mark.vllm),
]
ASK = [{"role": "user", "content": QUESTION}]
# Long enough for an engine to keep in its prefix cache.
LONG_PROMPT = list(range(1000, 1200))
FORECAST = {
    "type": "object",
    "properties": {"sky": {"enum": ["clear", "cloudy"]}, "note": {"type": "string", "maxLength": 30}},
    "required": ["sky", "note"],
}
FORECAST_FORMAT = {"type": "json_schema", "json_schema": {"name": "forecast", "schema": FORECAST}}
WEATHER = """
    from ng_core import Environment, tool

    class Weather(Environment):
        @tool
        def get_weather(self, city: str): return f"cold in {city}"
        def verify(self, response): return response.final_text == "I see a rainbow."
"""


@pytest.fixture(scope="module", params=ENGINES)
def engine(request):
    return request.param


@pytest.fixture(scope="module")
def running(engine, tiny_model, tmp_path_factory):
    fields = {"model_name": str(tiny_model)} | ({} if engine == "transformers" else engine_fields(engine))
    with Project(tmp_path_factory.mktemp(engine)) as project:
        project.write("env.py", WEATHER)
        running = project.start_mesh(mesh({f"{engine}_model": fields}, {"weather": {"entrypoint": "env.py"}}))
        running.references = {0: Reference(tiny_model)}
        yield running
        processes = running.descendants()
        running.process.kill()
        wait_for(lambda: not alive(processes), seconds=5)


@pytest.fixture
def url(running):
    return running.url("model")


@pytest.fixture
def new_weights(running, tiny_model, tmp_path):
    def make(version):
        running.references[version] = Reference(tiny_model).save_changed(tmp_path / str(version), version)
        return tmp_path / str(version)

    return make


def complete(url, prompt=LONG_PROMPT, **settings):
    traced = Traced(url)
    reply = request(f"{traced.base}/completions", {"prompt": prompt, "max_tokens": 12, **settings}, timeout=600)
    assert reply.status == 200, reply.text
    return traced.sequences()


def assert_exact(running, sequence):
    """Each sampled token has the log-prob that a plain forward pass gives under the version that it carries."""
    for turn in sequence.turns:
        for version in set(sequence.versions[turn.start : turn.end]):
            prompt, reply = sequence.ids[: turn.start], sequence.ids[turn.start : turn.end]
            expected = running.references[version].logprobs(prompt, reply, turn.temperature, turn.grammar)
            at = [index for index in range(turn.start, turn.end) if sequence.versions[index] == version]
            found = [sequence.logprobs[index] for index in at]
            assert found == pytest.approx([expected[index - turn.start] for index in at], abs=1e-3)


def assert_serves(running, version):
    for temperature in (1, 0.5, 0):
        for sequence in complete(running.url("model"), temperature=temperature, n=2):
            assert set(sequence.versions) == {-1, version}
            assert_exact(running, sequence)


@pytest.mark.parametrize("streamed", [False, True])
def test_a_three_turn_tool_conversation_is_one_sequence_of_untouched_ids(running, url, tokenizer, streamed):
    traced, messages = Traced(url), list(ASK)
    for city in ("Oslo", "Lima", None):
        if streamed:
            with traced.client.chat.completions.stream(
                model="m", messages=messages, temperature=0, extra_body={"tools": TOOLS}
            ) as stream:
                message = stream.get_final_completion().choices[0].message
        else:
            message = traced.chat(messages, tools=TOOLS, temperature=0).choices[0].message
        messages.append(message.model_dump(exclude_none=True))
        if city:
            messages.append({"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": f"cold in {city}"})
    assert message.content == "I see a rainbow."
    [sequence] = traced.sequences()
    assert sampled(sequence) == turn_ids(tokenizer)
    assert tokenizer.encode(tokenizer.decode(sequence.ids)) != sequence.ids
    assert sum(sequence.loss_mask) == sum(map(len, turn_ids(tokenizer)))
    assert_exact(running, sequence)


def test_the_agent_returns_its_episode(running, tokenizer):
    params = {"input": QUESTION, "temperature": 0, "tools": [{"type": "function", **TOOLS[0]["function"]}]}
    reply = request(f"{running.url('agent')}/run?episode=true", {"responses_create_params": params}).json
    [trajectory] = reply["episode"]["trajectories"]
    [sequence] = trajectory["payload"]["sequences"]
    assert (reply["reward"], trajectory["reward"], trajectory["role"]) == (1, 1, "policy")
    with_loss = [id for id, mask in zip(sequence["ids"], sequence["loss_mask"], strict=True) if mask]
    assert with_loss == [id for turn in turn_ids(tokenizer) for id in turn]


@pytest.mark.parametrize("streamed", [False, True])
def test_a_reply_fits_its_schema_and_its_logprobs_are_under_the_mask(running, url, streamed):
    traced = Traced(url)
    reply = traced.chat(ASK, response_format=FORECAST_FORMAT, temperature=1.5, n=3, stream=streamed)
    texts = ["", "", ""]
    for choice in [choice for chunk in reply for choice in chunk.choices] if streamed else reply.choices:
        texts[choice.index] += (choice.delta if streamed else choice.message).content or ""
    for text in texts:
        jsonschema.validate(json.loads(text), FORECAST)
    for sequence in traced.sequences():
        assert_exact(running, sequence)
        assert 0 in sequence.logprobs[sequence.turns[0].start :]


def test_a_forced_call_continues_the_conversation(running, url):
    traced = Traced(url)
    tools = [*TOOLS, {"type": "function", "function": {"name": "report", "parameters": FORECAST}}]
    messages = list(ASK)
    for _ in range(2):
        named = {"type": "function", "function": {"name": "report"}}
        [choice] = traced.chat(messages, tools=tools, tool_choice=named, logprobs=True, top_logprobs=3).choices
        [call] = choice.message.tool_calls
        assert (call.function.name, choice.message.content, choice.finish_reason) == ("report", None, "tool_calls")
        jsonschema.validate(json.loads(call.function.arguments), FORECAST)
        assert {len(token.top_logprobs) for token in choice.logprobs.content} >= {1, 3}
        messages += [
            choice.message.model_dump(exclude_none=True),
            {"role": "tool", "tool_call_id": call.id, "content": "ok"},
        ]
    [sequence] = traced.sequences()
    assert_exact(running, sequence)


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_an_echo_has_the_logprobs_of_each_prompt_even_if_that_is_cached(running, url, tokenizer, max_tokens):
    prompts = [LONG_PROMPT + LONG_PROMPT, LONG_PROMPT, [7]]
    complete(url)
    body = {"prompt": prompts, "echo": True, "logprobs": 2, "max_tokens": max_tokens, "temperature": 0, "seed": 1}
    reply = request(f"{url}/v1/completions", body, timeout=600).json
    for index, (prompt, choice) in enumerate(zip(prompts, reply["choices"], strict=True)):
        first, *logprobs = choice["logprobs"]["token_logprobs"]
        assert (choice["index"], first) == (index, None)
        assert choice["text"].startswith(tokenizer.decode(prompt))
        assert len(prompt) + min(max_tokens, 1) <= 1 + len(logprobs) <= len(prompt) + max_tokens
        expected = running.references[0].logprobs(prompt[:1], prompt[1:], 1) if prompt[1:] else []
        assert logprobs[: len(expected)] == pytest.approx(expected, abs=1e-3)
        for logprob, top in zip(logprobs, choice["logprobs"]["top_logprobs"][1:], strict=True):
            assert 1 <= len(top) <= 2 and logprob <= max(top.values())
    assert reply["usage"]["prompt_tokens"] == sum(map(len, prompts))


def test_logprobs_match_a_plain_forward_pass(running):
    assert_serves(running, 0)


def test_a_repeated_prompt_is_reported_as_cached(url):
    ask = {"prompt": list(range(2000, 2200)), "max_tokens": 1}
    first, second = (request(f"{url}/v1/completions", ask).json["usage"]["prompt_tokens_details"] for _ in range(2))
    assert first["cached_tokens"] == 0
    assert 128 <= second["cached_tokens"] <= 200


def test_a_trace_has_exactly_what_top_k_and_top_p_left_to_draw_from(url, engine):
    if engine == "vllm":
        pytest.skip("vLLM refuses them, as the next test shows")
    traced = Traced(url)
    ask = {"prompt": [2000], "max_tokens": 1, "n": 128, "temperature": 3, "top_k": 6, "top_p": 0.5}
    request(f"{traced.base}/completions", ask)
    exchanges = traced.trace().model_dump()["exchanges"]
    [kept] = {frozenset(exchange["kept"]["ids"][0]) for exchange in exchanges}
    drawn = {one["sampled_ids"][0]: one["logprobs"][0] - one["kept"]["log_masses"][0] for one in exchanges}
    assert set(drawn) == kept
    assert sum(map(math.exp, drawn.values())) == pytest.approx(1, abs=0.02)


def test_top_p_and_top_k_leave_logprobs_alone_or_are_refused(running, url, engine):
    for settings in ({"top_p": 0.8}, {"top_k": 3}):
        if engine == "vllm":
            assert "leave those off" in request(f"{Traced(url).base}/completions", {"prompt": "a", **settings}).text
        else:
            assert_exact(running, *complete(url, temperature=0.5, **settings))
    greedy, narrow = ({"prompt": "Hello", "max_tokens": 8, **more} for more in ({"temperature": 0}, {"top_k": 1}))
    assert (
        request(f"{url}/v1/completions", narrow).json["choices"]
        == request(f"{url}/v1/completions", greedy).json["choices"]
    )


def test_n_and_top_logprobs(url):
    reply = Traced(url).chat([{"role": "user", "content": "Hi"}], n=3, max_tokens=4, logprobs=True, top_logprobs=2)
    assert [choice.index for choice in reply.choices] == [0, 1, 2]
    entries = [entry for choice in reply.choices for entry in choice.logprobs.content]
    assert len(entries) == reply.usage.completion_tokens
    assert all(
        len(e.top_logprobs) == 2 and e.top_logprobs[0].logprob >= max(e.logprob, e.top_logprobs[1].logprob)
        for e in entries
    )


def test_a_seed_is_honoured_or_refused(url, engine):
    def text(seed):
        return request(f"{url}/v1/completions", {"prompt": "a", "max_tokens": 8, "temperature": 2, "seed": seed}).json

    if engine == "sglang":
        assert "can't honour 'seed'" in text(1)["error"]["message"]
    else:
        assert text(1)["choices"] == text(1)["choices"] != text(2)["choices"]


@pytest.mark.parametrize("streamed", [False, True])
def test_a_stop_string_is_cut_from_the_text_but_stays_in_the_ids(url, tokenizer, streamed):
    traced = Traced(url)
    reply = traced.chat(ASK, tools=TOOLS, temperature=0, stop=["lo"], tool_choice="none", stream=streamed)
    text = "".join(c.choices[0].delta.content or "" for c in reply) if streamed else reply.choices[0].message.content
    [[ids]] = map(sampled, traced.sequences())
    assert text.endswith('"Os')
    assert tokenizer.decode(ids) == text + "lo"


def test_the_limit_is_clamped_to_the_window_and_an_overflow_is_named(url, engine):
    window = WINDOW - (6 if engine == "sglang" else 0)
    for room in (26, 1):
        sequences = complete(url, [7] * (window - room), max_tokens=64, temperature=2, n=8)
        assert max(len(sequence.ids) for sequence in sequences) == window
    error = request(f"{url}/v1/completions", {"prompt": [7] * window}).json["error"]
    assert error["type"] == "context_length_exceeded"


BAD = [{"prompt": prompt} for prompt in ([49152], [-1], [2**70], [], "", [1.5], [True], "a" * 10**6)]
BAD += [{"prompt": prompts} for prompts in ([[[1]]], [[1], []], [[1], [49152]], ["a", 1], ["a"] * 1025)]
BAD += [{"temperature": value} for value in (-1, 1e-30, 1e30, float("nan"), "hot")]
BAD += [
    {"top_p": 0},
    {"top_k": -2},
    {"max_tokens": 0},
    {"n": 10**6},
    {"logprobs": 10**6},
    {"stop": [""]},
    {"stop": [1]},
]
BAD += [{"logit_bias": {"99999": 1}}, {"echo": 1}, {"frequency_penalty": 1}, {"unheard_of": 1}, {"stop": "\ud83d"}]
EXTREME = [{"top_p": 1e-300}, {"top_k": 10**30}, {"max_tokens": 10**30, "stop": list("aeiou")}, {"temperature": 0.01}]
EXTREME += [{"prompt": "\ud83d\x00"}, {"temperature": 100}, {"prompt": "\ud83d", "echo": True, "logprobs": 20}]


def test_no_request_kills_the_engine(running, url):
    for settings, statuses in [*((bad, {400}) for bad in BAD), *((extreme, {200, 400}) for extreme in EXTREME)]:
        reply = request(f"{url}/v1/completions", {"prompt": "a", "max_tokens": 4} | settings)
        assert reply.status in statuses, (str(settings)[:80], reply.text)
    assert_serves(running, 0)
    assert "exited" not in running.stderr


def test_a_bad_update_leaves_the_old_weights_serving(running, url, new_weights):
    from safetensors.torch import load_file, save_file

    folder = new_weights(9)
    file = folder / "model.safetensors"
    good, norm = {name: tensor.clone() for name, tensor in load_file(file).items()}, "model.norm.weight"
    damages = {
        "cut short": lambda: os.truncate(file, 5000),
        "not finite": lambda: save_file(good | {norm: good[norm] / 0}, file),
        "but the model has": lambda: save_file(good | {norm: good[norm][:4]}, file),
        "is missing": lambda: save_file({name: good[name] for name in good.keys() - {norm}}, file),
        "no safetensors file": file.unlink,
    }
    for message, damage in damages.items():
        damage()
        with pytest.raises(MeshError, match=message):
            push(url, folder, 9)
    assert request(f"{url}/weights").json["version"] == 0
    assert_serves(running, 0)


def test_no_cache_outlives_its_weights(running, url, new_weights):
    push(url, new_weights(1), 1)
    assert request(f"{url}/weights").json["version"] == 1
    assert_serves(running, 1)


def test_a_broadcast_is_served_or_refused_and_one_that_breaks_off_is_never_served(
    running, url, engine, new_weights, monkeypatch
):
    from ng_core.modeling.shared_tensors import layout_of

    folder = new_weights(9)
    if engine != "sglang":
        with pytest.raises(MeshError, match="only sglang_model takes weights by broadcast"):
            broadcast(url, folder, 9)
        return
    group = {"name": "nobodysends", "host": "127.0.0.1", "port": free_port(), "backend": "gloo", "receivers": 1}
    group["tensors"] = tensors = layout_of(FolderLearner(folder).tensors())
    mistakes = {"is missing": {"tensors": tensors[1:]}, "there are 1": {"receivers": 2}, "can't be reached": {}}
    for message, mistake in mistakes.items():
        assert message in request(f"{url}/weights", {"version": 9, "broadcast": group | mistake}).text

    def break_one_off():
        """The sender finds no last tensor, and dies after it has sent the others."""

        def without_the_last(order):
            return dumps(order | {"shared": order["shared"] | {"tensors": tensors[:-1]}})

        monkeypatch.setattr("trainer_server.weight_sync.broadcast.dumps", without_the_last)
        with pytest.raises(MeshError, match="did not load the weights"):
            broadcast(url, folder, 9)
        monkeypatch.undo()
        reply = request(f"{url}/v1/completions", {"prompt": "a", "max_tokens": 2})
        assert (reply.status, reply.json["error"]["type"]) == (503, "weights_missing")
        wait_for(lambda: not request(f"{url}/weights").json["missing"], 300)

    async def as_a_trainer(client):
        config = TrainerConfig(model_server="model", sources={}, weight_sync="broadcast")
        with contextlib.closing(WeightSync(client, config, folder.parent / "sync")) as sync:
            sync.choose_transport(source_of(FolderLearner(new_weights(1))), Abilities(), Collocation())
            await sync.publish(1)
            await asyncio.to_thread(break_one_off)

    with_mesh(url, as_a_trainer)
    assert_serves(running, 1)


def test_weights_come_through_memory_or_else_by_the_next_transport(running, url, new_weights, tmp_path, caplog):
    class Elsewhere(FolderLearner):
        def invitation_to_read(self):
            invitation = super().invitation_to_read()
            return invitation | {"block": invitation["block"] | {"name": "rollmesh-" + "0" * 32}}

    async def publish(learner, client):
        abilities = Abilities.model_validate(request(f"{url}/weights").json["abilities"])
        config = TrainerConfig(model_server="model", sources={})
        with contextlib.closing(WeightSync(client, config, tmp_path / "sync")) as sync:
            sync.choose_transport(source_of(learner), abilities, Collocation())
            await sync.release()
            await sync.publish(1)

    caplog.set_level("INFO")
    folder = new_weights(1)
    running.references[1] = Reference(folder).save_changed(tmp_path / "near", 7)
    near = FolderLearner(tmp_path / "near")
    with_mesh(url, partial(publish, near))
    assert "weights go to model through shared memory" in caplog.text
    # The trainer fills the block again while the engine samples.
    near.block.fill((name, tensor * 0) for name, tensor in near.tensors())
    assert_serves(running, 1)

    running.references[1] = Reference(folder)
    with_mesh(url, partial(publish, Elsewhere(folder)))
    assert "does not hold the block" in caplog.text
    assert_serves(running, 1)


def test_updates_under_load_lose_no_request(running, url, engine, new_weights):
    folders, stop, sequences = {version: new_weights(version) for version in (2, 3)}, threading.Event(), []

    def keep_sampling(number):
        while not stop.is_set():
            if number:
                sequences.extend(complete(url, [5, 6, 7], max_tokens=200, temperature=2))
            else:
                traced = Traced(url)
                reply = traced.chat(ASK, response_format=FORECAST_FORMAT, temperature=2)
                jsonschema.validate(json.loads(reply.choices[0].message.content), FORECAST)
                sequences.extend(traced.sequences())

    def has_sampled(version):
        assert not any(sampler.done() and sampler.result() for sampler in samplers)
        return any(max(sequence.versions) == version for sequence in sequences)

    with ThreadPoolExecutor(4) as pool:
        samplers = [pool.submit(keep_sampling, number) for number in range(4)]
        try:
            for version, folder in folders.items():
                wait_for(partial(has_sampled, version - 1), 300)
                if version == 2:
                    assert [request(f"{url}/weights/release", {}).status for _ in range(2)] == [200, 200]
                if version == 2 and engine == "sglang":
                    broadcast(url, folder, version)
                else:
                    push(url, folder, version, shared=version == 2)
        finally:
            stop.set()
        for sampler in samplers:
            sampler.result()
    assert any(len(set(sequence.versions) - {-1}) > 1 for sequence in sequences)
    for sequence in sequences:
        assert sequence.versions == sorted(sequence.versions)
        assert_exact(running, sequence)
    shutil.rmtree(folders[3])
    assert_serves(running, 3)


def test_a_launched_engine_takes_no_orders_without_its_key(running, engine):
    if engine == "transformers":
        pytest.skip("it has no port of its own")
    arguments = psutil.Process(running.instance("model")["pid"]).children()[0].cmdline()
    url = f"http://127.0.0.1:{arguments[arguments.index('--port') + 1]}"
    assert request(f"{url}/update_weight_version", {"new_version": "theirs"}).status == 401
    assert "rollmesh-key-" not in running.output + " ".join(arguments)


def test_after_a_kill_the_last_pushed_weights_serve_again(running, engine):
    server = psutil.Process(running.instance("model")["pid"])
    victim = server if engine == "transformers" else server.children()[0]
    doomed = [victim, *victim.children(recursive=True)]
    victim.kill()
    wait_for(lambda: not alive(doomed))
    assert_serves(running, 3)


def test_a_restarted_server_without_its_weights_answers_503_until_it_has_them(running, url, new_weights):
    push(url, folder := new_weights(4), 4)
    shutil.rmtree(folder)
    os.kill(running.instance("model")["pid"], signal.SIGKILL)
    wait_for(lambda: running.instance("model")["status"] != "ready")
    reply = request(f"{url}/v1/completions", {"prompt": "a", "max_tokens": 2}, timeout=600)
    assert (reply.status, reply.json["error"]["type"]) == (503, "weights_missing")
    assert request(f"{url}/weights").json["missing"]
    push(url, new_weights(5), 5)
    assert not request(f"{url}/weights").json["missing"]
    assert_serves(running, 5)
