"""Which kept completion a report means, and the prompt for a gap."""

import asyncio
from types import SimpleNamespace

import pytest

from models_servers.tokens import infill
from models_servers.tokens.engine import Chunk, Token
from models_servers.tokens.kept import KeptCompletions
from models_servers.tokens.parameters import CompletionParameters
from models_servers.tokens.sampling import Generation, sample
from ng_core.background import alongside
from ng_core.protocol.errors import MeshError
from ng_core.protocol.feedback import CompletionName


def keep(kept, id, prompt, *texts, suffix=""):
    generations = kept.add(id, [1, 2], CompletionParameters(prompt=prompt, suffix=suffix, n=len(texts))).generations
    generations |= {choice: Generation([], text, cut=False) for choice, text in enumerate(texts)}


def found(kept, **name):
    try:
        completion, choice = kept.find(CompletionName(**name))
    except MeshError as error:
        return error.status
    return completion.id, choice


def test_text_means_the_newest_exact_completion_of_that_prompt_and_else_a_trimmed_one():
    kept = KeptCompletions(10, 60)
    keep(kept, "old", "x =", " 1")
    keep(kept, "new", "x =", " 2", " 1")
    keep(kept, "longer", "x =", " 1 + 2\n")
    keep(kept, "other", "y \ud800=", " 1")
    assert found(kept, prompt="x =", completion=" 1") == ("new", 1)
    assert found(kept, prompt="x =", completion="1 +") == ("longer", 0)
    assert found(kept, prompt="y \ud800=", completion=" 1") == ("other", 0)
    assert [found(kept, prompt="x =", completion=text) for text in ("", " ", "+ 2", "3")] == [404] * 4


def test_requests_that_differ_only_in_their_suffix_are_told_apart():
    kept = KeptCompletions(10, 60)
    keep(kept, "first", "f(", "x", suffix=")")
    keep(kept, "second", "f(", "x", "y", suffix=", 2)")
    named = [found(kept, prompt="f(", completion="x", suffix=suffix) for suffix in (")", ", 2)", "]", None)]
    assert named == [("first", 0), ("second", 0), 404, 400]
    assert found(kept, prompt="f(", completion="y") == ("second", 1)


def test_a_choice_is_never_guessed():
    kept = KeptCompletions(10, 60)
    keep(kept, "two", "", "a", "b")
    assert [found(kept, id="two", choice=choice) for choice in (None, 1, 2)] == [400, ("two", 1), 400]


def test_completions_go_when_they_are_too_many_or_too_old():
    kept = KeptCompletions(2, 0.02)
    for id in "abc":
        keep(kept, id, "", "text")
    assert [found(kept, id=id) for id in "abc"] == [404, ("b", 0), ("c", 0)]

    async def until_none_is_left():
        with alongside(kept.by_id.expire_forever()):
            while len(kept):
                await asyncio.sleep(0.01)

    asyncio.run(until_none_is_left())
    with pytest.raises(MeshError, match=r"'c' is unknown or has expired: only the last 2 are kept, for 0\.02 s"):
        kept.find(CompletionName(id="c"))


def test_a_stream_has_nothing_to_keep_before_its_first_token(tokenizer):
    async def generate(request):
        yield Chunk([])
        yield Chunk([Token(100, -1, 1)])

    async def show(so_far):
        shown.append(so_far.ids)

    shown = []
    asyncio.run(
        sample(SimpleNamespace(generate=generate), SimpleNamespace(grammar=None, stop=[]), tokenizer, frozenset(), show)
    )
    assert shown == [[100]]


def test_the_users_code_is_not_read_as_a_template():
    template = infill.template_for({"<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<|fim_prefix|>"})
    assert infill.filled(template, r"f'{suffix}\1", "{prefix}'") == (
        r"<fim_prefix>f'{suffix}\1<fim_suffix>{prefix}'<fim_middle>"
    )
    assert infill.template_for({"<fim_prefix>"}) is None
