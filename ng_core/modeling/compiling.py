"""torch.compile, for functions that may never be called."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

# All layers share their code, and so its variants: with and without a gradient, a window or an adapter.
_MAX_VARIANTS = 64


def compiled_when_called(function: Callable[..., Any]) -> Callable[..., Any]:
    """One graph serves every number of tokens. Loading the compiler takes seconds, so that waits for the first call."""

    @cache
    def compiled() -> Callable[..., Any]:
        result: Callable[..., Any] = torch.compile(function, dynamic=True)
        torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, _MAX_VARIANTS)
        return result

    return lambda *args, **options: compiled()(*args, **options)
