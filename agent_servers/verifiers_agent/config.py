"""The fields of `verifiers_agent`."""

import contextlib
import importlib.metadata
import pkgutil
import re
from typing import Annotated

from pydantic import AfterValidator, Field

from agent_servers.catalogue import CatalogueConfig
from ng_core.config.schema import File
from ng_core.jsontext import Json

# Under `other_models`, this name stands for all of a task's judges.
JUDGE = "judge"


class VerifiersConfig(CatalogueConfig):
    """An environment of verifiers gives the tasks, plays the episodes and scores them.

    `other_models` takes the names of its seats, and `judge`.
    """

    taskset: Annotated[str, AfterValidator(lambda name: File(name) if name.endswith(".py") else name)] = Field(
        min_length=1, description="The name of an installed taskset, or a Python file that exports one."
    )
    env: Json = Field(
        default_factory=dict,
        description="verifiers' own `env` block, such as `{taskset: {game: Wordle-v0}, player: {max_turns: 6}}`.",
    )

    def extras(self) -> dict[str, str]:
        return {"verifiers": "verifiers"}

    @classmethod
    def choices(cls) -> dict[str, list[str]]:
        from verifiers.v1 import tasksets
        from verifiers.v1.utils.loaders import taskset_class

        names = {module.name for module in pkgutil.iter_modules(tasksets.__path__)}
        for package in importlib.metadata.distributions():
            if any(re.fullmatch(r"verifiers(?![\w.-])[^;]*", need) for need in package.requires or ()):
                names.add(package.name)
        loadable = []
        for name in sorted(names):
            with contextlib.suppress(Exception):  # Not all that needs verifiers is a taskset of this version.
                taskset_class(name)
                loadable.append(name)
        return {"taskset": loadable}
