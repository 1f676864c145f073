"""The embedded engine with pictures, against transformers' own pass."""

from dataclasses import replace

import pytest

from tests.support.embedded import finish, ids_of, params_of, scheduler_of
from tests.support.vision_models import FAMILIES, Prompts, Reference, asking, picture

# The first two have the same ids.
CONVERSATIONS = [
    [asking("See", picture(0), "What?")],
    [asking("See", picture(1), "What?")],
    [asking("See", picture(0), "And", picture(2, 32, 16), picture(0), "Why?")],
    [asking("Nothing to see")],
]


def engine_for(prompts, **options):
    from models_servers.transformers_model.engine.sight import Sight
    from ng_core.modeling.language_model import load_language_model
    from ng_core.modeling.vision.seeing import SeeingModel

    model = load_language_model(prompts.source, "cpu", "float32").requires_grad_(False)
    reserved = prompts.template.encode("".join(prompts.processor.family.reserved_tokens))
    scheduler = scheduler_of(model, **options)
    scheduler.runner.sight = Sight(SeeingModel(model, prompts.processor))
    return scheduler, set(reserved)


def submit(scheduler, prompt, seed, **settings):
    from models_servers.transformers_model.engine.scheduler import Request

    scheduler.waiting.append(
        request := Request(replace(params_of([], 5, **settings), prompt=prompt), seed, lambda news: None)
    )
    return request


@pytest.mark.parametrize("options", [{}, {"chunk": 5, "cache": 150, "looks_ahead": True}], ids=["whole", "in chunks"])
@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs_are_those_of_transformers(vision_model, family, options):
    prompts = Prompts(vision_model(family))
    scheduler, reserved = engine_for(prompts, **options)
    requests = [submit(scheduler, prompts(messages), seed) for seed, messages in enumerate(CONVERSATIONS * 2)]
    finish(scheduler)
    reference = Reference(vision_model(family))
    # transformers' own pass would take a sampled image token for a picture.
    plain = [pair for pair in zip(CONVERSATIONS * 2, requests, strict=True) if not reserved & set(ids_of(pair[1]))]
    assert len(plain) > 4
    for messages, request in plain:
        expected = reference.logprobs(messages, ids_of(request)).tolist()
        assert [token.logprob for token in request.tokens] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_a_teacher_scores_a_reply_with_its_pictures(vision_model, family):
    prompts = Prompts(vision_model(family))
    scheduler, _ = engine_for(prompts)
    reply = [10, 20, 30]
    request = submit(scheduler, prompts(CONVERSATIONS[2]).followed_by(reply), 0, scores_prompt=True)
    finish(scheduler)
    expected = Reference(vision_model(family)).logprobs(CONVERSATIONS[2], reply).tolist()
    assert [token.logprob for token in request.prompt_tokens[-3:]] == pytest.approx(expected, abs=1e-4)


def test_a_cached_prefix_ends_at_another_picture(vision_model):
    prompts = Prompts(vision_model("qwen3_vl"))
    scheduler, _ = engine_for(prompts)
    first, other = map(prompts, CONVERSATIONS[:2])
    assert first.ids == other.ids
    cached = []
    for prompt in (first, other, first):
        request = submit(scheduler, prompt, 0)
        finish(scheduler)
        cached.append(request.sequence.cached_tokens)
    assert cached == [0, first.pictures[0].start, len(first) - 1]
