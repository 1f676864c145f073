"""SmolLM2-135M-Instruct, embedded and behind `transformers serve`."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.models import SMOL, Reference
from tests.support.project import free_port, mesh, request, wait_for
from tests.support.tracing import Traced

PROMPTS = ["What is the capital of France?", "Hi", "Name three fruits that grow in warm places, and their colours."]


@pytest.fixture(scope="module")
def running(module_project):
    return module_project.start_mesh(mesh({"transformers_model": {"max_model_len": 256}}))


def chat(running, prompt, **settings):
    body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": 8, **settings}
    return request(f"{running.url('model')}/v1/chat/completions", body, timeout=200)


def said(reply):
    return reply.json["choices"][0]["message"]["content"]


def test_a_batch_of_mixed_requests_matches_generate_on_each_alone(running, tokenizer):
    from transformers import AutoModelForCausalLM

    limits = [12, 3, 8]
    with ThreadPoolExecutor(3) as pool:
        replies = list(pool.map(lambda prompt, n: chat(running, prompt, temperature=0, max_tokens=n), PROMPTS, limits))
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32")
    for prompt, limit, reply in zip(PROMPTS, limits, replies, strict=True):
        messages = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=limit, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        assert said(reply) == tokenizer.decode(ids, skip_special_tokens=True)
        assert reply.json["usage"]["completion_tokens"] == len(ids)
    assert [reply.json["choices"][0]["finish_reason"] for reply in replies] == ["stop", "length", "length"]


def test_a_seed_repeats_in_any_batch_and_a_tiny_top_p_is_greedy(running):
    alone = said(chat(running, PROMPTS[2], seed=1, temperature=1.5))
    settings = [{"seed": 1, "temperature": 1.5}, {"seed": 2, "temperature": 1.5}, {"top_p": 1e-6}, {"temperature": 0}]
    with ThreadPoolExecutor(4) as pool:
        same, other, narrow, greedy = pool.map(lambda given: said(chat(running, PROMPTS[2], **given)), settings)
    assert same == alone != other
    assert narrow == greedy


def test_limits_and_refusals(running):
    assert chat(running, "word " * 220, max_tokens=64, seed=0, temperature=5).json["usage"]["total_tokens"] == 256
    assert chat(running, "word " * 300).json["error"]["type"] == "context_length_exceeded"
    assert "logit_bias" in chat(running, "a", logit_bias={"1": 1}).json["error"]["message"]
    assert "text only" in chat(running, [{"type": "image_url", "image_url": {"url": "data:,"}}]).text
    assert chat(running, "half a pair \ud83d", max_tokens=1).status == 200


def test_logprobs_match_a_plain_forward_pass(running):
    traced, reference = Traced(running.url("model")), Reference(SMOL)
    for temperature in (1, 0.5):
        traced.chat([{"role": "user", "content": PROMPTS[2]}], max_tokens=8, temperature=temperature, n=2)
    for exchange in traced.trace().exchanges:
        expected = reference.logprobs(exchange.added_ids, exchange.sampled_ids, exchange.temperature)
        assert exchange.logprobs == pytest.approx(expected, abs=1e-3)


def test_the_quick_start(project):
    arguments = ["+config_paths=[configs/quickstart.yaml]", "+output_jsonl_fpath=out.jsonl", "+limit=4", "+seed=0"]
    project.run("ng_collect_rollouts", *arguments, "+responses_create_params.max_output_tokens=24")
    assert project.counts() == (4, 4, 0)
    assert all(record["response"]["output"][0]["content"][0]["text"] for record in project.records())


def test_a_model_that_can_not_be_loaded(project):
    project.write("empty/readme.txt", "")
    project.write("mesh.yaml", mesh({"transformers_model": {"model_name": "./empty"}}))
    project.prompts(1)
    assert "error: model: can't load './empty'" in project.collect(status=2).stderr


@pytest.mark.engines
def test_openai_model_against_transformers_serve(project):
    def listening():
        assert server.process.poll() is None, server.output
        try:
            return request(f"http://127.0.0.1:{port}/health").status == 200
        except ConnectionError:
            return False

    port = free_port()
    server = project.start(
        "transformers", "serve", SMOL, "--host", "127.0.0.1", "--port", str(port), "--dtype", "float32"
    )
    wait_for(listening, 200)
    model = {"openai_model": {"model_name": SMOL, "openai_base_url": f"http://127.0.0.1:{port}/v1"}}
    project.write("mesh.yaml", mesh(model, {"library_judge_math": {}}))
    project.write("in.jsonl", [{"question": question, "answer": 4} for question in (PROMPTS[0], PROMPTS[2])])
    for api in ("auto", "chat"):
        sampling = "+responses_create_params={temperature:0,max_output_tokens:12}"
        project.collect(f"+model.api={api}", sampling, "+overwrite=true")
        short, long = project.records()
        assert "Paris" in short["response"]["output"][0]["content"][0]["text"]
        assert (short["termination"], long["termination"]) == ("completed", "max_output_tokens")
        assert project.metrics()["models"]["model"]["output_tokens"] > 0
