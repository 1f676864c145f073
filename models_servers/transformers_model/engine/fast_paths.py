"""The engine's fast paths. Each is tried at start-up against the plainer one, and is left if it fails or differs."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from transformers import PreTrainedModel

from models_servers.transformers_model.engine.attention import ATTENTION, PagedAttention, PlainAttention, Tokens
from models_servers.transformers_model.engine.cpu_linear import PackedWeights, is_worth_packing
from models_servers.transformers_model.engine.graphs import DecodeGraphs
from models_servers.transformers_model.engine.kv_store import KVStore
from models_servers.transformers_model.engine.paged_runner import PagedRunner
from models_servers.transformers_model.engine.sampler import Sampler
from models_servers.transformers_model.engine.step import Run, Sequence, Step
from ng_core.modeling.attention import AttentionShape, set_attention, survey
from ng_core.modeling.checks import (
    Differs,
    describe_failure,
    plain_logits,
    refuse_overflow,
    require_close,
    require_same_logits,
)

logger = logging.getLogger(__name__)
# Two prompts that begin alike, and what follows each. No vocabulary is too small for these ids.
_PROMPTS = ([3, 4, 5, 6, 7], [3, 4, 8, 9])
_REPLY = [10, 11, 5]


def paged_runner(model: PreTrainedModel, max_rows: int, max_cache_tokens: int | None) -> PagedRunner | None:
    """If it gives this model's own logits."""
    refuse_overflow(model, model.dtype)
    original = model.config._attn_implementation
    found = list[PagedRunner]()

    def check() -> None:
        expected = torch.stack([plain_logits(model, prompt + _REPLY)[-1 - len(_REPLY) :] for prompt in _PROMPTS], 1)
        found.append(PagedRunner(model, survey(model), max(max_rows, len(_PROMPTS)), max_cache_tokens))
        set_attention(model, ATTENTION)
        require_same_logits(probe(found[0]), expected.flatten(0, 1), model.dtype)

    if _passes(check, "this model's requests are decoded one by one"):
        return found[0]
    set_attention(model, original)
    return None


def try_packing(model: PreTrainedModel) -> PackedWeights | None:
    found: list[PackedWeights] = []
    if is_worth_packing(model):
        _passes(lambda: found.append(PackedWeights(model)), "linear layers do without oneDNN, which is slower")
    return found[0] if found else None


def try_kernel(runner: PagedRunner) -> None:
    store = runner.store

    def check() -> None:
        from models_servers.transformers_model.engine.kernels import KernelAttention

        for shape in set(store.shapes):
            # A window that these few tokens reach past.
            compare_attention(KernelAttention, replace(shape, window=min(shape.window, 40)), store.device, store.dtype)
        runner.attention = KernelAttention

    _passes(check, "attention does without its kernel, and decoding without CUDA graphs, which is slower")


def try_compiling_and_graphs(runner: PagedRunner, compiles: bool) -> None:
    """Again whenever the model's layers change."""
    runner.compile_layers(False)
    runner.graphs = None
    has_graphs = runner.attention is not PlainAttention and runner.store.device.type == "cuda"
    if not (compiles or has_graphs):
        return
    expected = probe(runner)

    def check() -> None:
        require_same_logits(probe(runner), expected, runner.store.dtype)

    if compiles:
        logger.info("compiling the layers; a first run takes minutes")
        runner.compile_layers(True)
        runner.compile_layers(_passes(check, "the layers are not compiled, which is slower"))
    if has_graphs:
        runner.graphs = DecodeGraphs(runner.prepare_decoding)
        if not _passes(check, "decoding does without CUDA graphs, which is slower"):
            runner.graphs = None


def try_compiled_sampler(sampler: Sampler, vocabulary: int, device: torch.device, dtype: torch.dtype) -> None:
    def check() -> None:
        logits = (3 * torch.randn(50, vocabulary, generator=torch.Generator().manual_seed(0))).to(device, dtype)
        sample = partial(sampler.sample, logits, torch.ones(50, 1, device=device), torch.arange(50, device=device))
        ids, normalizers = sample(is_compiled=True)
        expected_ids, expected = sample(is_compiled=False)
        # Rounding may decide a near tie.
        if (ids != expected_ids).sum() > 1 or not torch.allclose(normalizers, expected, atol=1e-4):
            raise Differs("it draws other tokens")

    sampler.is_compiled = _passes(check, "sampling is not compiled, which is slower")


def probe(runner: PagedRunner) -> torch.Tensor:
    """The logits after both prompts and after each token of their replies, step by step."""
    sequences = [Sequence(list(prompt), row=row) for row, prompt in enumerate(_PROMPTS)]
    logits = []
    try:
        for id in [*_REPLY, 0]:
            step = Step(budget=100)
            for sequence in sequences:
                if not runner.schedule(sequence, step, 0, is_alone=True):
                    raise MemoryError("there is no memory left for a cache")
                sequence.ids.append(id)
            logits.append(runner.run(step, torch.empty(0)))
    finally:
        runner.clear(free=True)
        runner.prefilled_tokens = 0
    return torch.cat(logits)


def compare_attention(
    kind: type[PagedAttention], shape: AttentionShape, device: torch.device, dtype: torch.dtype
) -> None:
    """Raise unless it agrees with the plain path, on random pages in a random order."""
    chunks = [Run(0, 0, 0, 70), Run(1, 70, 130, 9), Run(2, 79, 77, 1)]
    decoding = [Run(row, row, position, 1) for row, position in enumerate([0, 1, 15, 63, 64, 65, 128, 149])]
    for runs in (chunks, decoding):
        found, expected = (_random_attention(each, shape, runs, device, dtype) for each in (kind, PlainAttention))
        for pair in zip(found, expected, strict=True):
            require_close(*pair, dtype)


def _random_attention(
    kind: type[PagedAttention], shape: AttentionShape, runs: list[Run], device: torch.device, dtype: torch.dtype
) -> tuple[torch.Tensor, ...]:
    """The output, and the cache afterwards."""
    generator = torch.Generator().manual_seed(0)
    rows = 8
    width = 150
    store = KVStore([shape], rows, device, dtype)
    store.resize(rows * width)
    store.widen_table(width)
    store.table[:rows, :width] = torch.randperm(rows * width, generator=generator).view(rows, width).to(device)

    def random_tensor(*size: int) -> torch.Tensor:
        return torch.randn(size, generator=generator).to(device, dtype)

    for tensor in (store.keys[0], store.values[0]):
        tensor.copy_(random_tensor(*tensor.shape))
    places = [(run.row, run.position + offset) for run in runs for offset in range(run.length)]
    token_rows, positions = torch.tensor(places, device=device).T.contiguous()
    tokens = Tokens(positions, positions, token_rows, store.table[token_rows, positions].long())
    query = random_tensor(len(places), shape.heads, shape.key_channels)
    key, value = (random_tensor(len(places), *tensor.shape[1:]) for tensor in (store.keys[0], store.values[0]))
    return kind(store, tokens, runs)(0, query, key, value), store.keys[0], store.values[0]


def _passes(check: Callable[[], None], otherwise: str) -> bool:
    try:
        check()
    except Exception as error:
        logger.warning("%s: %s", otherwise, describe_failure(error))
        return False
    return True
