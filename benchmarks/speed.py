"""Rates, start, dump and idle memory; and the peer's rate with more worker processes."""

import time
from argparse import Namespace
from dataclasses import replace
from statistics import median

from rich.console import Console
from rich.table import Table

from benchmarks.figures import Figure, table
from benchmarks.processes import descendants, pss_bytes, timed
from benchmarks.products import PEER, ROLLMESH, Product, peer_workers
from benchmarks.workload import MESH, Collection, mesh, upstream

ROUNDS, DUMPS, SETTLE_SECONDS, LONG_PROMPT_BYTES = 3, 3, 5, 30_000


def headline(args: Namespace) -> Table:
    """The products take turns, because a machine's speed drifts over the minutes that the peer needs."""
    products = [ROLLMESH] if args.no_peer else [ROLLMESH, PEER]
    rounds = [[_measure(product, args) for product in products] for _ in range(ROUNDS)]
    for number, figures in enumerate(rounds, 1):
        Console().print(table(f"Round {number}", "", *figures))
    medians = [_medians(own) for own in zip(*rounds, strict=True)]
    title = f"{args.rollouts:,} short and {args.long_rollouts:,} long rollouts, {args.parallel} at once"
    caption = f"Medians of {ROUNDS} rounds. Rate over the whole command; CPU and memory of all processes"
    return table(title, caption, *medians)


def workers(args: Namespace) -> Table:
    def rates(product: Product, *overrides: str) -> list[Figure]:
        with upstream(), mesh(product, *overrides):
            # Lets workers that are still importing catch up.
            Collection(product, 64, 64).run()
            return _rates("", Collection(product, args.worker_rollouts, args.parallel))

    ours = rates(ROLLMESH)
    tried = {} if args.no_peer else {count: rates(PEER, *peer_workers(count)) for count in args.workers}
    best = max(tried.values(), key=lambda figures: figures[0].value, default=None)
    caption = "Its rate by num_workers: " + ", ".join(f"{figures[0]} with {count}" for count, figures in tried.items())
    return table(f"The peer at its best num_workers, {args.worker_rollouts:,} rollouts", caption, ours, best)


def _measure(product: Product, args: Namespace) -> list[Figure]:
    with upstream():
        mock = descendants()
        with mesh(product) as start:
            time.sleep(SETTLE_SECONDS)
            idle = pss_bytes(mock)
            short = _rates("", Collection(product, args.rollouts, args.parallel))
            long = _rates(", 30 KB", Collection(product, args.long_rollouts, args.parallel, LONG_PROMPT_BYTES))
    dumps = [timed(product, ["ng_dump_config", *MESH]) for _ in range(DUMPS)]
    return [
        *short,
        *long,
        Figure("Warm start to ready (s)", start, 2),
        Figure("ng_dump_config (s)", median(dumps), 2),
        Figure("Idle memory, PSS (MB)", idle / 1e6, 0),
    ]


def _medians(rounds: tuple[list[Figure], ...]) -> list[Figure]:
    return [replace(same[0], value=median(figure.value for figure in same)) for same in zip(*rounds, strict=True)]


def _rates(suffix: str, collection: Collection) -> list[Figure]:
    seconds, cpu = collection.run()
    return [
        Figure(f"Rollouts a second{suffix}", collection.rollouts / seconds, 1, more_is_better=True),
        Figure(f"CPU per rollout{suffix} (ms)", 1000 * cpu / collection.rollouts, 2),
    ]
