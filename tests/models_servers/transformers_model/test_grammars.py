"""Grammars and prompts' log-probs in the scheduler, beside requests that have neither."""

import re

import pytest

from ng_core.modeling.grammar import GrammarCompiler
from tests.support.backends import random_model
from tests.support.embedded import assert_exact, assert_logprobs, finish, ids_of, scheduler_of, submit
from tests.support.families import FORMATS, tokenizer_for
from tests.support.models import masked

PATTERN = "id-[0-9]{5,30}-(yes|no)"


@pytest.fixture(scope="module")
def tokenizer():
    return tokenizer_for(FORMATS["Qwen 3"])


@pytest.mark.parametrize("looks_ahead", [False, True])
def test_a_grammar_holds_through_a_short_cache_and_new_weights(tokenizer, looks_ahead, monkeypatch):
    import llguidance.hf

    from ng_core.modeling.checks import plain_logits

    monkeypatch.setattr("models_servers.transformers_model.engine.scheduler._HEADROOM", 1)
    end = tokenizer.eos_token_id
    model, plain = (random_model(settings={"vocab_size": len(tokenizer)}) for _ in range(2))
    scheduler = scheduler_of(model, cache=80, looks_ahead=looks_ahead, end_tokens=[end])
    grammar = GrammarCompiler(tokenizer, len(tokenizer)).compile(f"start: /{PATTERN}/ <[{end}]>")
    settings = [{}, {"temperature": 0}, {"top_p": 0.5}, {"top_k": 40, "top_logprobs": 20}]
    held = [submit(scheduler, [3, 4], 60, seed, grammar=grammar, **own) for seed, own in enumerate(settings)]
    free = [submit(scheduler, [3, 4], 30, seed) for seed in range(3)]
    for _ in range(5):
        scheduler.advance()
    scheduler.interrupt(free=False)
    finish(scheduler)
    assert scheduler.times_set_aside
    for request in held:
        ids = ids_of(request)
        assert re.fullmatch(PATTERN, tokenizer.decode(ids[:-1])) and ids[-1] == end
        logits = plain_logits(plain, [3, 4, *ids[:-1]])[-len(ids) :]
        expected = masked(logits, llguidance.hf.from_tokenizer(tokenizer), grammar.lark, ids).log_softmax(1)
        found = [token.logprob for token in request.tokens]
        assert found == pytest.approx(expected[range(len(ids)), ids].tolist(), abs=1e-3)
    assert [len(token.top) for token in held[-1].tokens[:4]] == [1, 1, 1, 10]
    for request in free:
        assert_exact(plain, request)


def test_a_grammar_that_comes_to_a_dead_end_fails_only_its_own_request(tokenizer):
    model, plain = (random_model(settings={"vocab_size": len(tokenizer)}) for _ in range(2))
    scheduler = scheduler_of(model)
    grammar = GrammarCompiler(tokenizer, len(tokenizer)).compile('start: /[ab]/ "cd" nothing\nnothing: nothing')
    stuck, free = submit(scheduler, [3], 9, grammar=grammar), submit(scheduler, [3], 9)
    finish(scheduler)
    assert (stuck.news[-1].status, stuck.news[-1].message) == (400, "the schema can't be enforced: no text fits it")
    assert_exact(plain, free)


@pytest.mark.parametrize("kind", [(), ("mistral", {"sliding_window": 16}), ("bloom", {})], ids=str)
def test_a_prompts_logprobs_are_those_of_a_plain_pass(kind):
    scheduler, plain = scheduler_of(random_model(*kind), chunk=64, looks_ahead=not kind), random_model(*kind)
    prompt = [3 + at * at % 47 for at in range(300)]
    requests = [submit(scheduler, prompt, 3, scores_prompt=True) for _ in range(2)]
    finish(scheduler)
    for request in requests:
        assert_exact(plain, request)
        scored = request.news[0].prompt_tokens
        assert [token.id for token in scored] == prompt[1:]
        assert_logprobs(plain, prompt[:1], scored)
