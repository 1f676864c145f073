"""What a collection needs from whoever shows it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol

from ng_core.jsontext import Json
from ng_core.protocol.usage import Usage
from rollmesh.collect.files import RunFiles
from rollmesh.collect.tally import Tally
from rollmesh.launch.log_sink import LogSink


class Display(Protocol):
    @property
    def log_sink(self) -> LogSink:
        """It takes the logs of the servers that the collection starts, and knows the secrets."""

    def progress(self, tally: Tally) -> AbstractContextManager[Callable[[Usage], None]]:
        """The context lasts while rollouts run. It yields a function that redraws, given the usage so far."""

    def stopped(self) -> None:
        """Say that the run was cancelled, and how to go on with it."""

    def summary(self, metrics: Json, files: RunFiles) -> None:
        """Show the outcome, also of a run that was stopped or has failed."""
