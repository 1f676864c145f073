"""The words that a command was given, the config that they make, and the command that goes on after a stop."""

import dataclasses
import shlex
from collections.abc import Collection

from ng_core.config.interpolate import variables_used
from ng_core.config.load import MeshConfig, load_config
from ng_core.config.overrides import parse_override
from ng_core.config.settings import Settings
from ng_core.config.tree import Problem

# For a command that has another setting for the same purpose.
_MEANT = {
    ("ng_train", "input_jsonl_fpath"): "train_fpath",
    ("ng_train", "output_jsonl_fpath"): "output_dir",
    ("ng_collect_rollouts", "train_fpath"): "input_jsonl_fpath",
    ("ng_collect_rollouts", "validation_fpath"): "input_jsonl_fpath",
}


@dataclasses.dataclass(frozen=True)
class CommandLine:
    program: str
    paths: list[str]
    overrides: list[str]
    # The settings that the program reads.
    used: Collection[str]

    def load(self, *, may_attach: bool = False) -> MeshConfig:
        """A file may hold the settings of several commands, but one that is typed is meant for this one."""
        config = load_config(self.overrides, may_attach=may_attach, samples=self.program != "ng_reverify")
        used = {*self.used, *variables_used(config.tree.plain())}
        for spec in () if may_attach else config.servers.values():
            used |= {*spec.config_type.shared_settings, *(["agent_name"] if spec.kind == "trainer_server" else [])}
        ignored = [
            Problem(node.origin, (name,), self._why_ignored(name))
            for name, node in config.tree.members.items()
            if name in Settings.model_fields and name not in used and node.origin.file is None
        ]
        return dataclasses.replace(config, problems=config.problems + ignored)

    def how_to_resume(self, config: MeshConfig) -> str:
        """Never a command that would discard the run."""
        switches = [key for key, spec in config.servers.items() if getattr(spec.valid, "overwrite", False)]
        if not (config.settings.overwrite or switches):
            return "The same command resumes the run."
        kept = [word for word in self.overrides if parse_override(word).path[-1] != "overwrite"]
        # Also where a file has turned it on. The command line is the strongest layer.
        words = [self.program, *self.paths, *kept, "+overwrite=false"]
        return f"This command resumes the run:\n  {shlex.join(words)}"

    def _why_ignored(self, name: str) -> str:
        meant = _MEANT.get((self.program, name))
        return f"{self.program} does not use this setting" + (f"; did you mean '{meant}'?" if meant else "")
