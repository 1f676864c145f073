"""What a training run saves beside its results: `provenance.json`, `code/` and `run_config.yaml`."""

import contextlib
import json
import logging
from pathlib import Path

from ng_core.atomic import atomic_write
from ng_core.client.directory import ServerInstance, reached_from
from ng_core.config.dump import to_yaml
from ng_core.config.load import MeshConfig
from ng_core.config.servers import ServerSpec
from ng_core.config.standalone import named_files
from ng_core.config.tree import KeyPath, leaves
from ng_core.digests import Stamp, stamp_of
from ng_core.jsontext import Json, loads
from rollmesh.handover.bundle import Bundle, Recipe
from rollmesh.handover.datasets import absolute_pattern
from rollmesh.handover.provenance import continued
from rollmesh.used_settings import TRAINING, names_in

logger = logging.getLogger(__name__)


class TrainingHandover:
    """Make it before the trainer starts. It writes only once the trainer has taken the folder for this config."""

    def __init__(self, config: MeshConfig, trainer: ServerSpec, instances: list[ServerInstance], folder: Path) -> None:
        self._config = config
        self._trainer = trainer
        self._folder = folder
        self._record_before = self._stamp_of_record()
        setup = trainer.valid.training_setup()
        self._resumes = any(folder.glob("checkpoints/step_*")) and not (setup.overwrites or setup.only_checks)
        by_key = {instance.process_name: instance for instance in instances}
        reached = list(reached_from(trainer.key, instances))
        # In a container, a trainer is told only its own part of the config.
        self._recipe = _recipe(config, trainer, reached, folder) if config.tree.members else None
        servers = {key: by_key[key] for key in (self._recipe.keys if self._recipe else reached)}
        self._bundle = Bundle(config, servers, folder / "code", self._recipe)

    def write_if_begun(self) -> None:
        """The trainer writes `run.json` as it begins. One that was refused, or had nothing to do, has not."""
        if self._stamp_of_record() in (None, self._record_before):
            return
        # `from_checkpoint` may name a run or a link, whose checkpoint is another by tomorrow.
        if parent := self._saved("run.json").get("parent"):
            self._bundle.change(self._trainer.path("from_checkpoint"), Path(parent["path"]))
        self._bundle.write(resuming=self._resumes)
        provenance = continued(self._saved("provenance.json") if self._resumes else {}, self._bundle.provenance)
        try:
            with atomic_write(self._folder / "provenance.json") as file:
                file.write(json.dumps(provenance, indent=2).encode() + b"\n")
            if not self._recipe:
                (self._folder / "run_config.yaml").write_text(to_yaml(self._config.public), "utf-8", "backslashreplace")
        except OSError as error:
            logger.warning("the run's provenance is not saved: %s", error)

    def _stamp_of_record(self) -> Stamp | None:
        with contextlib.suppress(OSError):
            return stamp_of((self._folder / "run.json").stat())
        return None

    def _saved(self, name: str) -> Json:
        with contextlib.suppress(OSError, ValueError, TypeError):
            return dict(loads((self._folder / name).read_bytes()))
        return {}


def _recipe(config: MeshConfig, trainer: ServerSpec, reached: list[str], folder: Path) -> Recipe:
    # A placement may name any server.
    keys = list(config.servers) if config.placement else reached
    changes: dict[KeyPath, object] = {trainer.path("output_dir"): None, ("output_dir",): folder.resolve()}
    datasets = [file for place, file, _ in named_files(config) if place[0] in reached and _is_dataset(place)]
    for field, name in leaves(trainer.fields):
        if _is_dataset(field) and (pattern := absolute_pattern(name)):
            changes[trainer.path(*field)] = pattern
            datasets.append(pattern)
    settings = names_in(TRAINING)
    return Recipe("ng_train", folder / "run_config.yaml", keys, settings, changes, datasets, owns_file=True)


def _is_dataset(place: KeyPath) -> bool:
    return str(place[-1]).endswith("_fpath")
