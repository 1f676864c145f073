"""Drive the embedded engine: its scheduler step by step in the test's own thread, or all of it."""

import pytest

from models_servers.tokens.engine import Chunk, GenerationRequest, Weights
from ng_core.protocol.prompt import Prompt
from ng_core.protocol.weights import Adapter
from tests.support.backends import random_model

PROMPT = [3, 9, 27, 4, 16]
ADAPTER = Adapter(rank=4, alpha=12)


def params_of(prompt, max_tokens=8, **settings):
    defaults = {"temperature": 1, "top_p": 1, "top_k": None, "top_logprobs": 0, "seed": None, "rollout_seed": None}
    rest = {"stop": [], "streamed": False, "needs_logprobs": True, "rollout": None}
    return GenerationRequest(Prompt(list(prompt)), max_tokens, **defaults | rest | settings)


def scheduler_of(model, rows=16, cache=None, chunk=512, looks_ahead=False, end_tokens=()):
    from models_servers.transformers_model.engine import fast_paths
    from models_servers.transformers_model.engine.sampler import Sampler
    from models_servers.transformers_model.engine.scheduler import Limits, Scheduler
    from models_servers.transformers_model.engine.separate_runner import SeparateRunner

    runner = fast_paths.paged_runner(model, rows, cache) or SeparateRunner(model, cache)
    sampler = Sampler(model.config.get_text_config().vocab_size, model.device)
    return Scheduler(runner, sampler, frozenset(end_tokens), Limits(rows, chunk, 600), model.device, looks_ahead)


def submit(scheduler, prompt, max_tokens=8, seed=0, **settings):
    """The request keeps what it is handed in `news`."""
    from models_servers.transformers_model.engine.scheduler import Request

    news = []
    request = Request(params_of(prompt, max_tokens, **settings), seed, news.append)
    request.news = news
    scheduler.waiting.append(request)
    return request


def finish(scheduler):
    for _ in range(10_000):
        if not scheduler.has_work:
            return
        scheduler.advance()
    pytest.fail("the scheduler makes no progress")


def ids_of(request):
    return [token.id for token in request.tokens]


def assert_exact(plain, request, tolerance=1e-3):
    """It ended well, was handed all of its tokens, and each has the log-prob of a plain pass."""
    *chunks, end = request.news
    assert end is None, end
    assert all(isinstance(chunk, Chunk) for chunk in chunks)
    assert [token for chunk in chunks for token in chunk.tokens] == request.tokens
    assert_logprobs(plain, request.params.prompt.ids, request.tokens, request.params.temperature, tolerance)


def assert_logprobs(plain, prompt, tokens, temperature=1, tolerance=1e-3):
    from ng_core.modeling.checks import plain_logits

    ids = [token.id for token in tokens]
    logits = plain_logits(plain, prompt + ids[:-1])[-len(ids) :].float()
    expected = (logits / (temperature or 1)).log_softmax(1)[range(len(ids)), ids]
    assert [token.logprob for token in tokens] == pytest.approx(expected.tolist(), abs=tolerance)


def engine_of(*kind, **options):
    from models_servers.transformers_model.engine.embedded import EmbeddedEngine, EngineOptions

    return EmbeddedEngine(random_model(*kind), lambda: random_model(*kind), frozenset(), 512, EngineOptions(**options))


async def reply(engine, max_tokens=6):
    return [token async for chunk in engine.generate(params_of(PROMPT, max_tokens)) for token in chunk.tokens]


async def share(engine, tensors, version, adapter=None):
    import torch

    from ng_core.modeling.shared_tensors import SharedBlock, layout_of

    block = SharedBlock(layout_of(tensors.items()), torch.device("cpu"))
    block.fill(tensors.items())
    await engine.copy(Weights(version, "label", None, [], adapter), block.invitation())


def changed(*kind):
    from ng_core.modeling.language_model import distinct_state

    model = random_model(*kind)
    for parameter in model.parameters():
        parameter += 0.05 * parameter.clone().normal_()
    return model, distinct_state(model)


def adapted(*kind, targets="all-linear"):
    import peft

    config = peft.LoraConfig(r=ADAPTER.rank, lora_alpha=ADAPTER.alpha, target_modules=targets, init_lora_weights=False)
    wrapper = peft.get_peft_model(random_model(*kind), config).eval()
    return wrapper.base_model.model, peft.get_peft_model_state_dict(wrapper)
