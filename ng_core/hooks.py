"""Which of its optional methods an environment or an agent has. No I/O."""

import inspect
from dataclasses import dataclass
from typing import Self

from ng_core.environment import Environment

# Users' classes may have a tool or an attribute of such a name, and that stays what it is.
_UNRESERVED = ("opening_turn", "user_turn", "tools_for_rollout", "end_episode", "reward_turn")


@dataclass(frozen=True)
class Hooks:
    speaks_first: bool
    answers: bool
    chooses_tools: bool
    generates_tasks: bool
    # Whether a row needs no prompt. An agent that makes its own rows knows what to do with them.
    writes_prompts: bool

    @classmethod
    def of(cls, implementation: type) -> Self:
        generator = inspect.getattr_static(implementation, "generate_tasks", None)
        generates_tasks = isinstance(generator, classmethod | staticmethod)
        speaks_first = _has_method(implementation, "opening_turn")
        is_environment = issubclass(implementation, Environment)
        # Any other server may say `needs_prompts = False`, as an agent does whose simulator gives the instruction.
        does_without = generates_tasks or getattr(implementation, "needs_prompts", True) is False
        return cls(
            speaks_first=speaks_first,
            answers=_has_method(implementation, "user_turn"),
            chooses_tools=_has_method(implementation, "tools_for_rollout"),
            generates_tasks=generates_tasks,
            writes_prompts=speaks_first or (does_without and not is_environment),
        )

    @property
    def converses(self) -> bool:
        return self.speaks_first or self.answers


def is_reserved(name: str) -> bool:
    """Whether only `Environment` itself may say what this name means."""
    return hasattr(Environment, name) and name not in _UNRESERVED


def _has_method(implementation: type, name: str) -> bool:
    if not issubclass(implementation, Environment):
        return False
    members = [vars(base)[name] for base in implementation.__mro__ if name in vars(base)]
    # A method that overrides a tool is a tool.
    is_tool = any(hasattr(member, "__rollmesh_tool__") for member in members)
    method = getattr(implementation, name)
    return inspect.isroutine(method) and method is not getattr(Environment, name) and not is_tool
