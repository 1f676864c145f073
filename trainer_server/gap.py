"""How far the sampler's log-probs may be from the trainer's under the same weights. No I/O."""

import math

from trainer_server.config import TrainerConfig
from trainer_server.measures import Total

# The metric that is judged: the absolute difference on sequences that the present weights sampled. Below temperature 1
# it is multiplied by the temperature, which magnifies rounding as much as it does the logits.
ON_POLICY_GAP = "on_policy_gap"
# Several times the mean that rounding gives, even in a model whose experts it makes change places.
_LIMITS = {"float32": 0.01, "float16": 0.05, "bfloat16": 0.2}


def refusal(gap: Total | None, config: TrainerConfig, trainer_dtype: str, sampler_dtype: str | None) -> str | None:
    """Why the update must not be made, if the gap is more than rounding explains."""
    # A report may be on a completion from before a restart, whose version other weights have had since.
    if not gap or not gap.size or config.max_logprob_gap is None or config.feedback:
        return None
    if config.max_logprob_gap == "auto":
        rounding = max(_LIMITS[trainer_dtype], _LIMITS[sampler_dtype or "bfloat16"])
        # The mean of a few tokens swings more.
        limit = rounding * (1 + 4 / math.sqrt(gap.size))
    else:
        limit = config.max_logprob_gap
    mean = gap.sum / gap.size
    # One that is not finite is the update's to skip.
    if not math.isfinite(mean) or mean <= limit:
        return None
    return (
        f"the log-probs of '{config.model_server.name}' differ from the trainer's by {mean:.3g} a token under the same "
        f"weights, and at most {limit:.3g} is allowed, so the gradient would be wrong and no update was made. See that "
        "both load the same model, and that the engine neither quantizes it nor changes its logits. To accept a gap "
        "that you understand, set the trainer's max_logprob_gap"
    )
