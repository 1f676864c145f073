"""The words that a command was given, the config that they make, and the command that goes on after a stop."""

import dataclasses
import os
import shlex
from collections.abc import Collection

from ng_core.config.load import MeshConfig, load_config
from ng_core.config.overrides import parse_override
from rollmesh.used_settings import refusing_unused


def is_override(word: str) -> bool:
    """A path may look like one, as `results/lr=1e-5` does."""
    key, equals, _ = word.partition("=")
    return (word.startswith(("+", "~")) or bool(equals and "/" not in key)) and not os.path.exists(word)


@dataclasses.dataclass(frozen=True)
class CommandLine:
    program: str
    paths: list[str]
    overrides: list[str]
    # The settings that the program reads.
    used: Collection[str]

    def with_all_paths(self) -> "CommandLine":
        """This is for a program that takes any number of words that are no settings."""
        further = [word for word in self.overrides if not is_override(word)]
        overrides = [word for word in self.overrides if word not in further]
        return dataclasses.replace(self, paths=[*self.paths, *further], overrides=overrides)

    def load(self, *, may_attach: bool = False) -> MeshConfig:
        config = load_config(
            self.overrides, may_attach=may_attach, samples=self.program not in ("ng_reverify", "ng_audit")
        )
        return refusing_unused(config, self.program, self.used, may_attach=may_attach)

    def how_to_resume(self, config: MeshConfig) -> str:
        """Never a command that would discard the run."""
        trainer_overwrites = any(spec.valid.training_setup().overwrites for spec in config.servers.values())
        if not (config.settings.overwrite or trainer_overwrites):
            return "The same command resumes the run."
        kept = [word for word in self.overrides if parse_override(word).path[-1] != "overwrite"]
        # Also where a file has turned it on. The command line is the strongest layer.
        words = [self.program, *self.paths, *kept, "+overwrite=false"]
        return f"This command resumes the run:\n  {shlex.join(words)}"
