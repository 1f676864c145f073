"""What sets one kind of review apart from another."""

from collections.abc import Iterable, Iterator
from typing import Protocol

from ng_core.client.directory import ServerInstance
from ng_core.client.runner import Runner
from ng_core.jsontext import Json
from rollmesh.review.source import StepFile


class Reviewer(Protocol):
    # `reverify` or `audit`.
    kind: str
    title: str
    # It names the review's files, unless the user does.
    default_name: str
    # The settings that decide its results, for the fingerprint.
    decisive: Json
    # The servers that it calls itself. `servers` finds them.
    called: list[str]

    def choose(self, file: StepFile, rollouts: Iterator[tuple[str, Json]]) -> Iterable[str]:
        """Return the keys of the rollouts of this file that are to be reviewed."""

    def servers(self, instances: list[ServerInstance]) -> list[str]:
        """Return the keys of all the servers that the chosen rollouts need."""

    async def prepare(self, runner: Runner) -> None:
        """Refuse running servers that can't do the work."""

    async def review(self, runner: Runner, record: Json) -> Json:
        """Return the rollout's line in the review, or raise MeshError."""

    def metrics(self, rows: Iterator[Json]) -> Json:
        """Sum up the reviewed rollouts of one file, with their `count`."""

    def findings(self, metrics: list[Json]) -> Json:
        """Say what the steps show together, for the review's record."""
