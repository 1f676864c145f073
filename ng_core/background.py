"""Tasks beside the current one: those that outlive it, and those that must not."""

import asyncio
import contextlib
from collections.abc import Coroutine, Iterable, Iterator
from typing import Any, TypeVar

Result = TypeVar("Result")


class Background:
    """Keeps each task until it is done. The event loop alone would let it be collected."""

    def __init__(self) -> None:
        self.tasks: set[asyncio.Task[None]] = set()

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self.tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self.tasks.discard)
        return task


@contextlib.contextmanager
def alongside(*work: Coroutine[Any, Any, Result]) -> Iterator[list[asyncio.Task[Result]]]:
    """Runs while the block does."""
    tasks = [asyncio.create_task(each) for each in work]
    try:
        yield tasks
    finally:
        for task in tasks:
            task.cancel()


async def together(work: Iterable[Coroutine[Any, Any, Result]]) -> list[Result]:
    """The results in order. The first error cancels the rest and, unlike in a TaskGroup, is raised as itself."""
    with alongside(*work) as tasks:
        return await asyncio.gather(*tasks)
