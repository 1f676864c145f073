"""The rows of `metrics.jsonl`. No I/O."""

import math
from collections.abc import Iterable, Iterator
from statistics import fmean

from ng_core.client.directory import ServerInstance
from ng_core.jsontext import Json
from ng_core.protocol.rows import metrics_in
from ng_core.rewards import mean_range
from ng_core.statistics import clustered_mean
from trainer_server.config import TrainerConfig
from trainer_server.data.batching import versions_in
from trainer_server.data.config import DataConfig
from trainer_server.data.pool import Batch
from trainer_server.data.rollouts import CUT_ENDINGS, Outcome


def beside(outcomes: Json, own: Json) -> Json:
    """Join the outcomes' figures and the trainer's own. A verifier's metric gives up a name that is taken."""
    return {f"verifier/{name}" if name in own else name: value for name, value in outcomes.items()} | own


def row_at(step: int, values: Json) -> Json:
    """JSON has no numbers that are not finite, so those become null."""
    finite = {name: None if isinstance(v, float) and not math.isfinite(v) else v for name, v in values.items()}
    return {"step": step} | beside(finite, {"step": step})


def of_outcomes(outcomes: list[Outcome], prefix: str = "") -> Json:
    """Rewards and counts, in all, for each source, and for each agent that a multi_task_agent chose."""
    row = _counts(outcomes, prefix)
    for name in sorted({outcome.source.name for outcome in outcomes if outcome.source}):
        row |= _counts([o for o in outcomes if o.source and o.source.name == name], f"{name}/{prefix}")
    routed = [outcome for outcome in outcomes if outcome.source and outcome.agent != outcome.source.agent]
    for name in sorted({outcome.agent for outcome in routed}):
        row = _counts([outcome for outcome in routed if outcome.agent == name], f"{name}/{prefix}") | row
    return row


def of_examples(outcomes: list[Outcome], prefix: str = "") -> Json:
    """These are the counts of supervised data, which has no rewards."""
    counts = {
        "examples": sum(bool(outcome.episodes) for outcome in outcomes),
        "examples_failed": sum(bool(outcome.errors) for outcome in outcomes),
        "examples_too_long": sum(bool(outcome.too_long) for outcome in outcomes),
    }
    return {prefix + name: count for name, count in counts.items()}


def of_step(batch: Batch, version: int, own: Json, config: TrainerConfig) -> Json:
    """Return a step's row. `own` has the figures of the update, which began from the weights of this version."""
    if config.is_supervised:
        lengths = [sum(len(versions_in(episode)) for episode in group.episodes) for group in batch.groups.values()]
        return of_examples(batch.seen) | {"epoch": batch.epoch, "trained_tokens": sum(lengths)} | own
    row = of_batch(batch, version, config) | own
    return beside(of_outcomes(batch.seen), row | of_sampling(batch.seen, row, config))


def of_batch(batch: Batch, version: int, config: DataConfig) -> Json:
    """A group's age is the number of updates since its oldest token was sampled."""
    sampled = [[versions_in(episode) for episode in group.episodes] for group in batch.groups.values()]
    ages = [version - min((v for versions in group for v in versions), default=version) for group in sampled]
    lengths = {"sampled_tokens_mean": _mean(len(versions) for group in sampled for versions in group)}
    return {
        **({} if config.embodied else lengths),
        "groups_refilled": batch.refilled,
        "groups_incomplete": batch.incomplete,
        **({} if batch.flat_tasks is None else {"flat_tasks": batch.flat_tasks}),
        "age_mean": _mean(ages),
        "age_max": max(ages),
    }


def of_sampling(outcomes: list[Outcome], seconds: Json, config: DataConfig) -> Json:
    """The sampler's speed and the share of prompts that it had in its cache, by the usage in the rollouts' replies."""
    usages = [usage for o in outcomes for row in o.rows if (usage := (row.get("response") or {}).get("usage"))]
    read = sum(usage.get("input_tokens", 0) for usage in usages)
    if config.embodied or config.feedback or not read:
        return {}
    written = sum(usage.get("output_tokens", 0) for usage in usages)
    cached = sum((usage.get("input_tokens_details") or {}).get("cached_tokens", 0) for usage in usages)
    # A sampler that runs ahead works through the whole step.
    span = seconds["step_seconds" if config.max_staleness else "sample_seconds"]
    return {"sampled_tokens_per_second": written / span, "cache_hit_share": cached / read}


def of_placement(trainer: list[ServerInstance], sampler: list[ServerInstance]) -> Json:
    """It is empty unless a placement has given GPUs to both."""
    gpus = {"trainer_gpus": sum(node.gpus for node in trainer), "sampler_gpus": sum(node.gpus for node in sampler)}
    return gpus if all(gpus.values()) else {}


def _counts(outcomes: list[Outcome], prefix: str) -> Json:
    rows = [row for outcome in outcomes for row in outcome.rows]
    reported = [metrics_in(row) for row in rows]
    names = sorted({name for metrics in reported for name in metrics})
    means = {name: _mean(metrics[name] for metrics in reported if name in metrics) for name in names}
    counts: Json = {
        "reward_mean": _mean(row["reward"] for row in rows),
        "reward_stderr": clustered_mean([row["reward"] for row in outcome.rows] for outcome in outcomes).stderr,
        "scored": len(rows),
        "failed": sum(len(outcome.errors) for outcome in outcomes),
        "too_long": sum(outcome.too_long for outcome in outcomes),
        "truncated_share": _mean(row.get("termination") in CUT_ENDINGS for row in rows),
    }
    if (divergence := _mean(_log_ratios_to_teacher(outcomes))) is not None:
        counts["teacher_kl"] = divergence
    if rows and counts["failed"]:
        rewards = [row["reward"] for row in rows]
        low, high = mean_range(sum(rewards), len(rewards), min(rewards), max(rewards), counts["failed"])
        counts |= {"reward_mean_low": low, "reward_mean_high": high}
    return {prefix + name: value for name, value in beside(means, counts).items()}


def _log_ratios_to_teacher(outcomes: list[Outcome]) -> Iterator[float]:
    trajectories = (t for outcome in outcomes for episode in outcome.episodes for t in episode.trajectories)
    for sequence in (sequence for trajectory in trajectories for sequence in trajectory.sequences):
        if teacher := sequence.teacher_logprobs:
            yield from (sequence.logprobs[at] - teacher[at] for at, mask in enumerate(sequence.loss_mask) if mask)


def _mean(values: Iterable[float]) -> float | None:
    return fmean(listed) if (listed := list(values)) else None
