"""`tinker_model` alone, through the real SDK."""

import pytest

from tests.support.models import Reference
from tests.support.project import request
from tests.support.tinker import KEY, SERVICES, offline

pytestmark = [pytest.mark.tinker, pytest.mark.slow]
SAY_RED = {"messages": [{"role": "user", "content": "say red"}], "max_tokens": 3}


def block(service, **fields):
    fields = {"model_name": service.model, "base_url": service.url, "api_key": KEY} | fields
    return {"model": {"responses_api_models": {"tinker_model": fields}}}


@pytest.mark.parametrize("tinker_service", SERVICES, indirect=True)
def test_it_gives_the_models_own_tokens_and_refuses_what_it_cannot_do(project, tinker_service):
    url = project.start_mesh(block(tinker_service, return_token_id_information=True)).url("model")
    reference = Reference(tinker_service.model)

    def chat(**fields):
        return request(f"{url}/v1/chat/completions", SAY_RED | fields, timeout=600)

    choices = chat(n=8, seed=1).json["choices"]
    assert choices == chat(n=8, seed=1).json["choices"]
    assert len({choice["message"]["content"] for choice in choices}) > 1
    for choice in choices:
        message = choice["message"]
        assert choice["finish_reason"] == "stop"
        expected = reference.logprobs(message["prompt_token_ids"], message["generation_token_ids"], 1)
        assert message["generation_log_probs"] == pytest.approx(expected, abs=1e-4)
    assert chat(temperature=0).json["choices"][0]["message"]["content"] == "red"

    ids = [3, 7, 9, 1, 4, 10]
    echo = request(f"{url}/v1/completions", {"prompt": ids, "echo": True, "logprobs": 0, "max_tokens": 0}, timeout=600)
    scores = echo.json["choices"][0]["logprobs"]["token_logprobs"]
    assert scores[1:] == pytest.approx(reference.logprobs(ids[:1], ids[1:], 1), abs=1e-4)

    for fields, message in [
        ({"logprobs": True, "temperature": 0.5}, "only at temperature 0 or 1"),
        ({"logprobs": True, "top_logprobs": 2}, "gives no top_logprobs"),
        ({"response_format": {"type": "json_object"}}, "no grammar"),
    ]:
        refused = chat(**fields)
        assert refused.status == 400 and message in refused.text, refused.text
    assert "only by 'reference'" in request(f"{url}/weights", {"version": 1, "path": tinker_service.model}).text


def test_weights_that_are_not_found_leave_the_old_ones_serving(project, fake_tinker):
    url = project.start_mesh(block(fake_tinker)).url("model")
    assert "is not found" in request(f"{url}/weights", {"version": 1, "reference": "tinker://a/sampler_weights/b"}).text
    report = request(f"{url}/weights").json
    assert (report["version"], report["context_length"]) == (0, 128)
    assert request(f"{url}/v1/chat/completions", SAY_RED).status == 200


def test_a_service_that_is_wrong_is_refused_with_the_cause(fake_tinker):
    from pydantic import SecretStr

    from ng_core.interop.tinker.access import PUBLIC_URL
    from ng_core.interop.tinker.service import Service
    from ng_core.protocol.errors import UsageError

    for url, key, model, message in [
        (fake_tinker.url, KEY, "Qwen/Qwen3-8B", "has no model 'Qwen/Qwen3-8B'"),
        (fake_tinker.url, "tml-another", fake_tinker.model, "401"),
        ("http://127.0.0.1:1", KEY, fake_tinker.model, "can't reach Tinker at http://127.0.0.1:1"),
        (PUBLIC_URL, "", fake_tinker.model, "needs a key"),
    ]:
        with offline(), pytest.raises(UsageError, match=message):
            Service(url, SecretStr(key), model, timeout=60)


def test_a_key_that_the_service_repeats_is_not_shown(project, fake_tinker):
    project.write("mesh.yaml", block(fake_tinker, api_key="tml-a-wrong-key"))
    output = project.run("ng_run", "+config_paths=[mesh.yaml]", "+head_server.port=0", status=2).output
    assert "*** is no key" in output and "tml-a-wrong-key" not in output
