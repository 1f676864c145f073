"""Loads a task of Inspect, and evaluates one of its samples."""

import functools
import os
import random
from typing import Any

import inspect_ai
from inspect_ai._eval.context import init_model_context
from inspect_ai._eval.loader import load_tasks
from inspect_ai._util.entrypoints import ensure_entry_points
from inspect_ai._util.registry import registry_info, registry_lookup, registry_params
from inspect_ai.dataset import MemoryDataset
from inspect_ai.model import get_model
from inspect_ai.scorer import _multi
from inspect_ai.scorer._scorer import unique_scorer_name
from pydantic_core import to_jsonable_python

from agent_servers.catalogue import Tasks
from agent_servers.inspect_agent.config import InspectConfig
from agent_servers.inspect_agent.models import POLICY, playing, replace_providers, scoring
from agent_servers.inspect_agent.runner import Order
from agent_servers.inspect_agent.scores import check_scored, metrics_of, reward_of
from ng_core.config.schema import Code
from ng_core.jsontext import Json
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, UsageError, did_you_mean

# The limits that the model's own replies reach. The others depend on the speed of our servers, or on a person.
_TERMINATIONS = {
    "message": "max_turns_exceeded",
    "turn": "max_turns_exceeded",
    "token": "max_response_length_exceeded",
    "context": "max_prompt_length_exceeded",
    "custom": "env_done",
}


class LoadedTask:
    def __init__(self, config: InspectConfig) -> None:
        self._config = config
        ensure_entry_points()
        replace_providers()
        self._policy = get_model(POLICY)
        # This reads Inspect's slow table of models once, for all rollouts.
        self._policy.api.model_family()
        init_model_context(self._policy)
        # Each replica must get the same samples from a task that draws them without a seed.
        random.seed(config.seed)
        self._task = _load(config)
        self._scorer = self._watch_scorers()
        self.samples = Tasks()
        for number, sample in enumerate(list(self._task.dataset)[: config.max_tasks], 1):
            _check_sandbox(self._task.sandbox or sample.sandbox, config)
            sample.id = number if sample.id is None else sample.id
            prompt = sample.input if isinstance(sample.input, str) else "\n\n".join(m.text for m in sample.input)
            self.samples.add(sample, _content(sample), str(sample.id), prompt)

    def play(self, order: Order, folder: str) -> Json:
        """This can be done once in a process. It returns rLLM's form of the episode."""
        playing.order = order
        # A reply from the cache of another rollout would not be the policy's.
        os.environ["INSPECT_CACHE_DIR"] = os.path.join(folder, "cache")
        sample = self._evaluate(self.samples.get(order.key), folder)
        if sample.limit and sample.limit.type not in _TERMINATIONS:
            error = ErrorType.TIMEOUT if sample.limit.type in ("time", "working") else ErrorType.NO_SCORE
            raise MeshError(error, f"the sample was stopped by its {sample.limit.type} limit")
        scores = sample.scores or {}
        return {
            "trajectories": [{"reward": reward_of(scores.get(self._scorer), self._scorer, self._config)}],
            "termination_reason": _TERMINATIONS[sample.limit.type] if sample.limit else "env_done",
            "metrics": metrics_of(scores, self._config),
        }

    def _evaluate(self, sample: Any, folder: str) -> Any:
        task = self._task
        task.dataset = MemoryDataset([sample], name=task.dataset.name, location=task.dataset.location)
        # The model and the repeats are the run's to choose.
        task.model = task.epochs = task.epochs_reducer = task.early_stopping = None
        logs = inspect_ai.eval(
            task,
            model=self._policy,
            log_dir=folder,
            log_realtime=False,
            display="none",
            ctl_server=False,
            fail_on_error=True,
            score_on_error=False,
        )
        if playing.failures:
            raise playing.failures[0]
        if not logs:
            raise MeshError(ErrorType.ENVIRONMENT_ERROR, "the evaluation was interrupted", retryable=True)
        # Only the sample counts: a metric over the whole dataset may well fail on a single one.
        played = next(iter(logs[0].samples or ()), None)
        if error := played.error if played else logs[0].error:
            raise MeshError(ErrorType.ENVIRONMENT_ERROR, _shortened(error.message))
        if played is None:
            raise MeshError(ErrorType.ENVIRONMENT_ERROR, f"the evaluation ended ({logs[0].status}) without the sample")
        return played

    def _watch_scorers(self) -> str:
        """Returns the name of the one that gives the reward."""
        names: list[str] = []
        for scorer in self._task.scorer or ():
            names.append(unique_scorer_name(scorer, names))
        if not names:
            raise UsageError("the task has no scorer, and so no reward")
        chosen = self._config.scorer or (names[0] if len(names) == 1 else None)
        if chosen is None or chosen not in names:
            raise UsageError(f"set `scorer` to the one of the task's scorers that gives the reward: {', '.join(names)}")
        self._task.scorer = list(map(_announced, self._task.scorer, names))
        _multi.tg_collect = functools.partial(_collect_whole_scores, _multi.tg_collect, chosen)
        return chosen


def _load(config: InspectConfig) -> Any:
    name = "@".join(config.task.parts()) if isinstance(config.task, Code) else config.task
    if not isinstance(config.task, Code) and registry_lookup("task", name) is None:
        raise UsageError(f"no task '{name}' is installed{did_you_mean(name, InspectConfig.choices()['task'])}")
    [task] = load_tasks([name], config.task_args)
    for argument in config.task_args.keys() - registry_params(task).keys():
        raise UsageError(f"task_args: {registry_info(task).name} has no argument '{argument}'")
    if task.sample_source is not None:
        raise UsageError("the task makes its samples while it runs, so they can't be split")
    return task


def _check_sandbox(sandbox: Any, config: InspectConfig) -> None:
    if sandbox is None or sandbox.type == "docker":
        return
    if sandbox.type != "local":
        raise UsageError(f"the task's sandbox '{sandbox.type}' is not supported; only docker and local are")
    if not config.allow_host_commands:
        raise UsageError("the task's sandbox 'local' runs the model's code on this machine; set allow_host_commands")


def _content(sample: Any) -> Any:
    """What makes the sample itself. That leaves out its id and the order of its choices, which tasks shuffle."""
    content = to_jsonable_python(sample, exclude={"id", "input"}, fallback=lambda value: type(value).__name__)
    messages = [] if isinstance(sample.input, str) else sample.input
    content["input"] = [message.model_dump(mode="json", exclude={"id"}) for message in messages] or sample.input
    letters = dict(zip("ABCDEFGHIJKLMNOPQRSTUVWXYZ", sample.choices or (), strict=False))
    targets = [sample.target] if isinstance(sample.target, str) else sample.target
    content["target"] = sorted(letters.get(target, target) for target in targets)
    content["choices"] = sorted(sample.choices or ())
    return content


def _shortened(message: str) -> str:
    """Inspect puts the whole request into the middle of some errors."""
    return message if len(message) <= 1000 else f"{message[:300]} ... {message[-700:]}"


def _announced(scorer: Any, name: str) -> Any:
    @functools.wraps(scorer)
    async def score(state: Any, target: Any) -> Any:
        token = scoring.set(name)
        try:
            return await scorer(state, target)
        finally:
            scoring.reset(token)

    return score


async def _collect_whole_scores(collect: Any, chosen: str, *arguments: Any) -> Any:
    """`multi_scorer` would leave out a grader that has failed, and give the mean of the others."""
    scores = await collect(*arguments)
    if scoring.get() == chosen:
        try:
            for score in filter(None, scores):
                check_scored(score, chosen)
        except MeshError as error:
            playing.failures.append(error)
    return scores
