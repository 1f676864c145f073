"""Which ways of sampling give replies that can be learnt from. No I/O."""

from collections.abc import Mapping
from typing import Any

from ng_core.jsontext import Json
from ng_core.protocol.episode import MAX_KEPT_TOKENS, SamplingSettings


def with_replayable_cut(params: Json) -> Json:
    """What top-p alone leaves may be most of the vocabulary, which is too much to record for each token."""
    return params | {"top_k": MAX_KEPT_TOKENS} if _has_top_p(params) and not _has_top_k(params) else params


def untrainable(params: Mapping[str, Any]) -> str | None:
    """Why replies that are sampled like this would give a wrong gradient."""
    if _has_top_k(params) and params["top_k"] > MAX_KEPT_TOKENS:
        return f"top_k can be at most {MAX_KEPT_TOKENS} in training, which records what each token was drawn from"
    if params.get("temperature") == 0:
        return "at temperature 0 nothing is sampled, so there is nothing to learn from"
    if params.get("seed") is not None:
        return "with a request's own seed, all rollouts of a task would be the same"
    return None


def untrainable_reply(reply: SamplingSettings) -> str | None:
    params = vars(reply)
    if problem := untrainable(params):
        return problem
    if (_has_top_p(params) or _has_top_k(params)) and not reply.kept:
        when = f"only in a rollout, and with a top_k of at most {MAX_KEPT_TOKENS}; tinker_model never records it"
        return f"top_p and top_k cut the distribution, and what they leave is recorded {when}"
    return None


def _has_top_p(params: Mapping[str, Any]) -> bool:
    return bool((params.get("top_p") or 1) < 1)


def _has_top_k(params: Mapping[str, Any]) -> bool:
    return bool((params.get("top_k") or 0) > 0)
