"""What a sweep is to do: its folder, and each run's config. Every config is checked before the first run starts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ng_core.config.load import MeshConfig
from ng_core.config.overrides import Override
from ng_core.config.tree import leaves
from ng_core.jsontext import dumps
from ng_core.protocol.errors import UsageError
from ng_core.scrubbing import Scrubber
from ng_core.secret_names import is_secret_name
from rollmesh.sweeping.grid import Combination, Grid, combinations_of
from rollmesh.used_settings import COLLECTING, TRAINING, names_in, refusing_unused

_NEVER_SWEPT = ("output_dir", "output_jsonl_fpath", "sweep_mode")

# It loads the shared arguments with these on top, and leaves any problem in the config.
Loader = Callable[[Sequence[Override]], MeshConfig]


@dataclass(frozen=True)
class SweepPlan:
    folder: Path
    trains: bool
    combinations: list[Combination]
    load: Loader
    # It knows the secrets of every run.
    scrub: Scrubber
    # The first config that is valid.
    example: MeshConfig
    # Why each run with a bad config will fail, by its name.
    refusals: dict[str, str]

    def path_of(self, combination: Combination) -> str:
        return combination.name if self.trains else f"{combination.name}/rollouts.jsonl"

    def config_of(self, combination: Combination) -> MeshConfig:
        """Read the files again, because an earlier run may have taken hours."""
        folder = self.folder / combination.name
        own = [Override(("output_dir",), _literal(str(folder)))]
        if not self.trains:
            own.append(Override(("output_jsonl_fpath",), None))
        elif "trial_name" not in combination.values:
            # A hosted tracker shows the run under this name.
            own.append(Override(("trial_name",), combination.name))
        config = _checked(self.load([*combination.overrides(), *own]), trains=self.trains)
        if config.errors:
            raise UsageError(_errors_in(config))
        return config


def plan_sweep(grid: Grid, load: Loader, default_folder: Path) -> SweepPlan:
    """Raise UsageError if no run could start. A run that is alone with its bad config fails in its turn."""
    for key in grid:
        if key.rpartition(".")[2] in _NEVER_SWEPT:
            raise UsageError(f"{key} can't be swept; each run gets a folder of its own in output_dir")
    combinations = combinations_of(grid)
    configs = {combination.name: load(combination.overrides()) for combination in combinations}
    scrub = Scrubber(secret for config in configs.values() for secret in config.scrub.secrets)
    _refuse_secrets(grid, scrub)

    first = next((config for config in configs.values() if not config.errors), None)
    if first is None:
        raise UsageError(_errors_in(configs[combinations[0].name]))
    trains = _trains(first)
    if first.settings.output_jsonl_fpath and first.tree.origin_at(("output_jsonl_fpath",)).file is None:
        raise UsageError("output_jsonl_fpath: each run has a file of its own; name the sweep's folder with output_dir")
    configs = {name: _checked(config, trains=trains) for name, config in configs.items()}
    refusals = {name: _errors_in(config) for name, config in configs.items() if config.errors}
    example = next((config for config in configs.values() if not config.errors), None)
    if example is None:
        raise UsageError(refusals[combinations[0].name])
    if not example.servers:
        raise UsageError('a sweep starts its own servers; name their config with "+config_paths=[...]"')
    folder = example.settings.output_dir if "output_dir" in example.tree.members else default_folder
    return SweepPlan(folder, trains, combinations, load, scrub, example, refusals)


def _trains(config: MeshConfig) -> bool:
    has_trainer = any(spec.kind == "trainer_server" for spec in config.servers.values())
    if config.settings.sweep_mode == "train" and not has_trainer:
        raise UsageError("the config has no trainer; add configs/train.yaml to +config_paths")
    return has_trainer and config.settings.sweep_mode != "evaluate"


def _checked(config: MeshConfig, *, trains: bool) -> MeshConfig:
    reads = names_in(["sweep_mode", *(TRAINING if trains else COLLECTING)])
    program = "a sweep of training runs" if trains else "a sweep of evaluations"
    return refusing_unused(config, program, reads, may_attach=not trains)


def _refuse_secrets(grid: Grid, scrub: Scrubber) -> None:
    """Swept values stand in folder names and in the table."""
    for key, values in grid.items():
        for path, value in leaves(list(values)):
            if "${" in str(value):
                continue
            field = [key.rpartition(".")[2], *(name for name in path if isinstance(name, str))][-1]
            is_hidden = str(value) in scrub.secrets and is_secret_name(field, variable=True)
            if is_hidden or "***" in scrub(dumps(value).decode().replace("***", "")):
                raise UsageError(f"{key} holds a secret, so it can't be swept; sweep variables, as in '${{a}},${{b}}'")


def _errors_in(config: MeshConfig) -> str:
    lines = [str(problem).removeprefix("error: ").removeprefix("command line: ") for problem in config.errors]
    return config.scrub("\n".join(lines))


def _literal(text: str) -> str:
    return text.replace("${", r"\${")
