"""What top-k and top-p left to draw each token from, worked out from the likeliest tokens. No I/O."""

import math

from models_servers.tokens.engine import Token
from ng_core.protocol.episode import KeptTokens


def kept_tokens(tokens: list[Token], top_k: int, top_p: float, *, cuts_jointly: bool) -> KeptTokens:
    """Each token comes with at least its `top_k` likeliest alternatives, or with all that a grammar allowed."""
    kept = KeptTokens(ids=[], log_masses=[])
    for token in tokens:
        candidates = {id: math.exp(logprob) for id, logprob in token.top[:top_k]}
        limit = math.inf if top_p == 1 else top_p * (1 if cuts_jointly else sum(candidates.values()))
        left: dict[int, float] = {}
        mass = 0.0
        for id, probability in candidates.items():
            if left and mass >= limit:
                break
            left[id] = probability
            mass += probability
        # At the edge, a tie or the engine's rounding may have let in one more.
        left.setdefault(token.id, math.exp(token.logprob))
        kept.ids.append(list(left))
        kept.log_masses.append(math.log(sum(left.values())))
    return kept
