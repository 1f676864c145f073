"""LongRoPE has two sets of frequencies, and a batch's longest request must not choose for the others."""

import pytest

from ng_core.modeling.source import ModelSource
from tests.support.embedded import PROMPT, assert_exact, finish, scheduler_of, submit
from tests.support.layouts import ORIGINAL_CONTEXT, long_rope


def load(folder, context_length=None):
    from ng_core.modeling.language_model import load_language_model

    return load_language_model(ModelSource(str(folder), context_length=context_length), "cpu", "float32")


@pytest.fixture
def folder(tmp_path):
    long_rope(tmp_path, 50)
    return tmp_path


def test_a_short_request_beside_a_long_one_is_as_it_is_alone(folder):
    scheduler = scheduler_of(load(folder))
    requests = [submit(scheduler, prompt, 3) for prompt in (PROMPT, PROMPT[::-1] * ORIGINAL_CONTEXT)]
    finish(scheduler)
    for request in requests:
        assert_exact(load(folder), request)


@pytest.mark.parametrize(("context_length", "repeats"), [(ORIGINAL_CONTEXT, 1), (None, ORIGINAL_CONTEXT)])
def test_a_sequence_that_fills_the_context_is_as_published(folder, context_length, repeats):
    import transformers

    from ng_core.modeling.checks import plain_logits

    published = transformers.AutoModelForCausalLM.from_pretrained(folder)
    ids = PROMPT * repeats
    assert plain_logits(load(folder, context_length), ids).allclose(plain_logits(published, ids), atol=1e-5)
