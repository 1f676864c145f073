"""Imports tau2 so that it calls no model by itself, and reads its tasks."""

import importlib
import os
import sys
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from typing import Any, NoReturn

from ng_core.protocol.errors import UsageError
from resources_servers.tau2_bench.calculator import calculate
from resources_servers.tau2_bench.config import Tau2Config, is_tau2_bench_installed

# What answers tau2's calls of `generate` in this rollout's thread.
current_generate: ContextVar[Callable[..., Any]] = ContextVar("current_generate")


@cache
def load_registry() -> Any:
    """Everything else of tau2's is imported after this."""
    if not is_tau2_bench_installed():
        raise UsageError(
            f"tau2-bench is not installed for {sys.executable}. Install it from its repository, "
            "sierra-research/tau2-bench, and name that interpreter in the field `python`. "
            "The package that pip finds under the name tau2 is unrelated"
        )
    # LiteLLM would download its price list, and tau2 would read keys from any .env file above it.
    os.environ.update(LITELLM_LOCAL_MODEL_COST_MAP="True", PYTHON_DOTENV_DISABLED="1")
    # It logs every message of every conversation.
    importlib.import_module("loguru").logger.disable("tau2")
    _replace("tau2.utils.llm_utils", completion=_refuse_completion)
    for caller in ("tau2.user.user_simulator", "tau2.evaluator.evaluator_nl_assertions"):
        _replace(caller, generate=lambda **request: current_generate.get()(**request))
    for domain in ("airline", "retail"):
        _replace(f"tau2.domains.{domain}.tools", eval=calculate)
    return importlib.import_module("tau2.registry").registry


def tasks_of(domain: str, split: str | None) -> dict[str, Any]:
    """The tasks of one of tau2's splits, or all of them, by their ids."""
    registry = load_registry()
    try:
        return {task.id: task for task in registry.get_tasks_loader(domain)(split)}
    except OSError as error:
        raise missing_data(domain, error) from None
    except ValueError as error:
        raise UsageError(f"tau2 can't load the tasks of {domain}: {error}") from None


def task_ids(config: Tau2Config, split: str) -> list[str]:
    tasks = held_out = tasks_of(config.tau2_domain, config.validation_split)
    if split == "train":
        train = tasks_of(config.tau2_domain, config.train_split)
        tasks = {task_id: task for task_id, task in train.items() if task_id not in held_out}
        if not tasks:
            raise UsageError(f"every task of the split '{config.train_split}' is in validation_split too")
    return [task_id for task_id, task in tasks.items() if not starts_midway(task)]


def starts_midway(task: Any) -> bool:
    """Such a task puts words into the model's mouth, which an environment's turn can't."""
    return bool(task.initial_state and task.initial_state.message_history)


def missing_data(domain: str, error: OSError) -> UsageError:
    return UsageError(
        f"tau2 lacks data for {domain}: {error}. Set TAU2_DATA_DIR to the folder `data` of its repository"
    )


def _replace(module: str, **names: Any) -> None:
    vars(importlib.import_module(module)).update(names)


def _refuse_completion(*, model: str, **_: Any) -> NoReturn:
    raise RuntimeError(f"tau2 tried to call {model} by itself, and not through a model server")
