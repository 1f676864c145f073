"""The training loop: gather groups of episodes, update the policy, hand the sampler the new weights."""

import contextlib
import logging
import time
from collections import Counter
from typing import Any

from ng_core.jsontext import Json
from ng_core.protocol.errors import RunError
from trainer_server import metrics
from trainer_server.best import is_validation
from trainer_server.data.examples import ExamplePool
from trainer_server.data.pool import Batch, stop_if_failing
from trainer_server.data.saved_rows import RecordedEstimator, rows_to_save
from trainer_server.measures import Total, add_totals, means_of
from trainer_server.run import Run, Unchanged
from trainer_server.validation import Validation
from trainer_server.warm_start import warm_start

logger = logging.getLogger(__name__)
_MAX_NON_FINITE_STEPS = 3


async def train(run: Run) -> None:
    config = run.config
    await warm_start(run)
    await _validate_if_due(run)
    non_finite_steps = 0
    while run.has_steps_left:
        await run.wait_while_drained()
        await run.wait_while_paused()
        started = time.monotonic()
        running_before = run.running_seconds
        run.phase = "sampling"
        steps_left = run.drain.steps_left(run.step)
        batch = await run.pool.next_batch(steps_left)
        if config.feedback:  # Reports may take hours to come, and a pause in that time must hold the served weights.
            await run.wait_while_paused()
        await run.inputs.confirm()
        sampled = time.monotonic()

        estimator = RecordedEstimator(run.estimate)
        samples = run.mini_batches([group.episodes for group in batch.groups.values()], estimator, config)
        learning_rate = config.learning_rate_at(run.step, config.max_steps)
        async with run.changing():
            version = run.step
            update = await _update(run, samples, learning_rate)
            run.step += 1
            updated = time.monotonic()
            if _sampler_needs_weights(run):
                await run.publish_weights()
            run.pool.release(*batch.groups)
            own = update | {"learning_rate": learning_rate} | _seconds(started, sampled, updated)
            if run.placed_gpus:
                own |= run.meter.add(batch, own, run.running_seconds - running_before, steps_left) | run.placed_gpus
            rollouts = rows_to_save(batch, estimator.advantages, config.save_episodes)
            run.record(metrics.of_step(batch, version, own, config), rollouts, "step")

        if skipped := update["updates_skipped"]:
            logger.warning("step %d: %d updates were skipped, as their gradients were not finite", run.step, skipped)
        non_finite_steps = non_finite_steps + 1 if skipped and skipped == len(samples) else 0
        if non_finite_steps == _MAX_NON_FINITE_STEPS:
            hint = "; the model may overflow in float16, which bfloat16 avoids" if config.dtype == "float16" else ""
            raise RunError(f"the loss or its gradient was not finite in {non_finite_steps} steps in a row{hint}")
        # A simulator's frames would otherwise stay in memory while the next step's come in.
        del samples
        if run.step % config.save_every == 0 or run.step == config.max_steps:
            await run.checkpoint()
        await _validate_if_due(run)
    if run.step < config.max_steps:
        logger.info("stopping early: %d validations in a row were no better", config.early_stopping_patience)
        await run.checkpoint()
    await run.save_final()


async def check(run: Run) -> None:
    """One rollout for each source, one update and one weight sync, which leave the weights as they are."""
    config = run.config
    started = time.monotonic()
    run.phase = "sampling"
    if config.is_supervised:
        batch = await run.pool.next_batch(steps_left=1)
        samples = run.mini_batches([group.episodes for group in batch.groups.values()], run.estimate, config)
    else:
        batch = await _one_rollout_of_each_source(run)
        # An advantage of 1 throughout, or the backward pass would be skipped.
        samples = run.mini_batches([o.episodes for o in batch.seen], lambda _, tokens: _ones(tokens), config)
    sampled = time.monotonic()
    async with run.changing():
        update = await _update(run, samples, 0.0)
        if update["updates_skipped"]:
            raise RunError("the loss or its gradient is not finite")
        run.step += 1
        updated = time.monotonic()
        await run.publish_weights()
        counts = metrics.of_examples(batch.seen) if config.is_supervised else metrics.of_outcomes(batch.seen)
        row = metrics.beside(counts, update | _seconds(started, sampled, updated))
        run.record(row, rows_to_save(batch, None, config.save_episodes), "step")


async def _one_rollout_of_each_source(run: Run) -> Batch:
    batch = Batch()
    for source in run.sources.values():
        outcome = await run.rollouts.of_task(source, source.task_of(0), 1, draw=0)
        batch.seen.append(outcome)
        if not outcome.episodes:
            reason = outcome.errors[0] if outcome.errors else "the prompt is too long"
            raise RunError(f"sources.{source.name}: {reason}")
    sizes = [source.config.group_size for source in run.sources.values()]
    # The estimator is tried on groups of the real size.
    run.mini_batches([o.episodes * n for o, n in zip(batch.seen, sizes, strict=True)], run.estimate, run.config)
    return batch


async def _update(run: Run, mini_batches: list[Any], learning_rate: float) -> Json:
    started = time.monotonic()
    update = await run.in_worker(run.learner.update, mini_batches, learning_rate, run.step)
    if refusal := update.pop("refusal", None):
        raise Unchanged(refusal)
    if (flops := update.pop("flops", None)) is None:
        return update
    seconds = time.monotonic() - started
    hardware = await run.in_worker(run.learner.hardware)
    return update | {
        "update_mfu": flops / seconds / hardware["peak_flops"],
        "peak_memory_gb": hardware["peak_memory_gb"],
    }


def _sampler_needs_weights(run: Run) -> bool:
    """Supervised data needs no sampler, so that gets only the weights that it validates, and the last ones."""
    if not run.config.is_supervised or run.step == run.config.max_steps:
        return True
    return run.has_validation_tasks and _is_validation_due(run)


def _is_validation_due(run: Run) -> bool:
    every = run.config.validate_every
    return run.step in (run.start.first_step, run.config.max_steps) or bool(every and run.step % every == 0)


async def _validate_if_due(run: Run) -> None:
    if not (run.has_validation and _is_validation_due(run)):
        return
    if not any(row["step"] == run.step and is_validation(row) for row in run.folder.rows):
        await _validate(run)
    await run.keep_if_best()


async def _validate(run: Run) -> None:
    started = time.monotonic()
    run.phase = "validating"
    own = await _loss_on_held_out(run, run.pool) if isinstance(run.pool, ExamplePool) else {}
    with contextlib.closing(Validation(run.sources.values(), run.rollouts, run.config)) as validation:
        of_tasks = await _reward_on_held_out(run, validation) if run.has_validation_tasks else {}
        row = metrics.beside(of_tasks, own | {"val_seconds": time.monotonic() - started})
        run.ranking.require_metric(row)
        run.record(row, validation.rows_to_save(), "validation")


async def _reward_on_held_out(run: Run, validation: Validation) -> Json:
    await run.sync.repair()
    await validation.run()
    await run.inputs.confirm()
    errors = [error for outcome in validation.outcomes for error in outcome.errors]
    count = len(errors) + sum(len(outcome.rows) for outcome in validation.outcomes)
    stop_if_failing(errors, count, count, run.config)
    # Their share was judged when they were read.
    validation.count_unreadable_rows()
    return metrics.of_outcomes(validation.outcomes, "val_")


async def _loss_on_held_out(run: Run, pool: ExamplePool) -> Json:
    totals: dict[str, Total] = {}
    counts = Counter[str]()
    async with run.evaluating():
        async for outcomes in pool.held_out():
            counts.update(metrics.of_examples(outcomes, "val_"))
            for samples in run.mini_batches([outcome.episodes for outcome in outcomes], run.estimate, run.config):
                found = await run.in_worker(run.learner.evaluate, samples)
                add_totals(totals, {f"val_{name}": Total(*total) for name, total in found.items()})
    return means_of(totals) | dict(counts)


def _ones(tokens: list[list[list[int]]]) -> list[list[list[float]]]:
    return [[[1.0] * len(turns) for turns in group] for group in tokens]


def _seconds(started: float, sampled: float, updated: float) -> Json:
    now = time.monotonic()
    parts = {"sample_seconds": sampled - started, "update_seconds": updated - sampled, "sync_seconds": now - updated}
    return {"step_seconds": now - started, **parts}
