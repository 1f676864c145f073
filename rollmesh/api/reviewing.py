"""`rollmesh.export`, `rollmesh.reverify` and `rollmesh.audit`: work with the rollouts that a run has saved."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from ng_core.config.load import MeshConfig
from ng_core.config.settings import LoadSettings
from ng_core.protocol.errors import UsageError
from ng_core.protocol.responses import without_nulls
from rollmesh import used_settings
from rollmesh.api.arguments import Arguments, EnvironmentArgument, ModelArgument, PathName, log_warnings, model_block
from rollmesh.api.events import EventDisplay, Listener, listener_for
from rollmesh.api.failures import without_secrets
from rollmesh.api.loading import Evaluation, Review, TrainingRun, load_evaluation, load_review, path_of
from rollmesh.api.loop_thread import LoopThread
from rollmesh.collect import export as exporting
from rollmesh.collect import reverify as reverifying
from rollmesh.collect.export import Exported
from rollmesh.review.auditing import Auditing
from rollmesh.review.rescoring import Rescoring
from rollmesh.review.reviewer import Reviewer
from rollmesh.review.reviewing import review
from rollmesh.review.source import Source, is_from_training

# A rollouts file, a training run's folder, or what `evaluate` or `train` has returned.
RunArgument = PathName | Evaluation | TrainingRun
_JUDGE = "judge_model"


def export(
    run: PathName | Evaluation,
    *,
    format: Literal["sft", "preference", "tasks"] = "sft",
    min_reward: float | None = None,
    terminations: Sequence[str] | None = None,
    pass_rate: Sequence[float] | None = None,
    part: str | None = None,
    **settings: Any,
) -> Exported:
    """Write a dataset of a collection's rollouts or tasks, and return its path with the counts of what went into it.

    Args:
        run: A rollouts file, or what `evaluate` has returned.
        format: `sft` and `preference` write chats for TRL, and `tasks` writes the dataset's own rows.
        min_reward: The least reward of an example, or of a pair's better rollout.
        terminations: The endings of the rollouts to use. Default: those that no limit has cut.
        pass_rate: For `tasks`, the least and the most share of a task's rollouts that pass, ends included.
        part: For `sft` and `tasks`, the named part of the reward that must pass. Default: the reward itself.
        settings: Those of `ng_export`, such as `pass_reward`, `output_jsonl_fpath` and `overwrite`.
    """
    options = {
        "format": format,
        "min_reward": min_reward,
        "terminations": terminations,
        "pass_rate": pass_rate,
        "part": part,
    }
    arguments = Arguments().plus({"export": without_nulls(options)}, settings)
    reads = [*used_settings.EXPORTING, *used_settings.ALSO_EXPORTING, LoadSettings]
    config = arguments.load("export", reads, may_attach=True)
    log_warnings(config)
    with without_secrets(config.scrub), LoopThread() as thread:
        return thread.run(lambda _: exporting.export(path_of(run).absolute(), config))


def reverify(
    run: RunArgument,
    *,
    environment: EnvironmentArgument | None = None,
    config_paths: Sequence[PathName] | PathName = (),
    overrides: Mapping[str, Any] | None = None,
    progress: bool | Listener = False,
    **settings: Any,
) -> Evaluation | Review:
    """Score saved rollouts again, without the policy. A collection gives an `Evaluation`, and training a `Review`.

    Args:
        run: A rollouts file, a training run's folder or one of its `episodes/` files, or a run that a call returned.
        environment: The changed environment: a class, a built-in's name, or `"file.py:Class"`.
        config_paths: YAML files. With neither these nor an environment, the running mesh is used.
        overrides: Config values by dotted key, as in `{"environment.tolerance": 0}`.
        progress: True prints progress, and a function gets each event.
        settings: Those of `ng_reverify`, such as `overwrite`. The same call again resumes.
    """
    arguments = Arguments.of_servers(environment, None).choosing_its_agent()
    arguments = arguments.plus({"config_paths": config_paths}, overrides, settings)
    reads = [*used_settings.REVERIFYING, *used_settings.ALSO_REVERIFYING]
    config = arguments.load("reverify", reads, may_attach=True, samples=False)
    log_warnings(config)
    path = path_of(run).absolute()
    if is_from_training(path):
        return _review(path, Rescoring(config), config, progress)
    with without_secrets(config.scrub), LoopThread() as thread:
        thread.run(
            lambda emit: reverifying.reverify(path, config, EventDisplay(config.scrub, emit)), listener_for(progress)
        )
    return load_evaluation(reverifying.output_for(path, config).absolute())


def audit(
    run: RunArgument,
    *,
    question: str,
    model: ModelArgument | None = None,
    judge: str | None = None,
    sample_size: int | None = None,
    config_paths: Sequence[PathName] | PathName = (),
    overrides: Mapping[str, Any] | None = None,
    progress: bool | Listener = False,
    **settings: Any,
) -> Review:
    """Have a judge model answer a question about a sample of each step, and return the share of yes by step.

    Args:
        run: A rollouts file, a training run's folder or one of its `episodes/` files, or a run that a call returned.
        question: What to ask about each rollout. Its answer must be yes or no.
        model: The judge, in any form that `evaluate` takes. It becomes the server `judge_model`.
        judge: The key of a model server in `config_paths` or in the running mesh. Default: `judge_model`.
        sample_size: How many rollouts of each step, or of a rollouts file, are drawn by `seed`.
        config_paths: YAML files. With neither these nor a model, the running mesh is used.
        overrides: Config values by dotted key, as in `{"audit.responses_create_params.temperature": 0}`.
        progress: True prints progress, and a function gets each event.
        settings: Those of `ng_audit`, such as `seed` and `max_cost`. The same call again resumes.
    """
    if model is not None and judge is not None:
        raise UsageError("pass either model, or the key of a model server as judge")
    servers = {} if model is None else {_JUDGE: {"responses_api_models": model_block(model)}}
    options = {"question": question, "judge": _JUDGE if servers else judge, "sample_size": sample_size}
    chosen = {f"audit.{name}": value for name, value in without_nulls(options).items()}
    arguments = Arguments().plus(servers, {"config_paths": config_paths}, overrides, settings, chosen)
    reads = [*used_settings.AUDITING, *used_settings.ALSO_AUDITING]
    config = arguments.load("audit", reads, may_attach=True, samples=False)
    log_warnings(config)
    return _review(path_of(run).absolute(), Auditing(config), config, progress)


def _review(path: Path, reviewer: Reviewer, config: MeshConfig, progress: bool | Listener) -> Review:
    with without_secrets(config.scrub), LoopThread() as thread:
        source = Source.at(path)
        reviewed = thread.run(
            lambda emit: review(source, reviewer, config, EventDisplay(config.scrub, emit)), listener_for(progress)
        )
    return load_review(reviewed.paths)
