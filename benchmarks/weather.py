"""Rollmesh beside NeMo Gym on the weather workload: two model calls and one tool call, with a mock for the model.

Both get the same commands, rows and upstream, on default settings. Logs and rollouts stay in .cache/bench/.
"""

import argparse
import os
import resource
import sys
import time

from rich.console import Console

from benchmarks import isolation, long_rollouts, scale, speed
from benchmarks.products import PEER, ROLLMESH, install_peer
from benchmarks.workload import warm_up

BESIDE_THE_PEER = {"headline": speed.headline, "workers": speed.workers, "in-flight": scale.in_flight}
PARTS = BESIDE_THE_PEER | {"memory": scale.memory, "turns": long_rollouts.turns}


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.weather", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=PARTS, default=list(PARTS), help="the parts to run (all)")
    add("--rollouts", type=count, default=5000, help="headline: rollouts with short prompts (%(default)s)")
    add("--long-rollouts", type=count, default=3000, help="headline: rollouts with 30 KB prompts (%(default)s)")
    add("--workers", type=count, nargs="+", default=[1, 2, 4], help="workers: the num_workers to try (1 2 4)")
    add("--worker-rollouts", type=count, default=2000, help="workers: rollouts for each try (%(default)s)")
    add("--at-once", type=count, default=8192, help="in-flight: rollouts, all at once (%(default)s)")
    add("--rows", type=count, default=200_000, help="memory: rows, against a tenth as many (%(default)s)")
    add("--parallel", type=count, default=256, help="rollouts at once in the other parts (%(default)s)")
    add("--no-peer", action="store_true", help="measure only Rollmesh")
    add("--peer-python", metavar="PATH", help="the Python 3.13 to install the peer with")
    args = parser.parse_args()
    if args.rows < 10:
        parser.error("--rows must be at least 10")
    args.no_peer = args.no_peer or not BESIDE_THE_PEER.keys() & args.only
    return args


def main() -> None:
    args = parse_arguments()
    ROLLMESH.home.mkdir(parents=True, exist_ok=True)
    if "turns" in args.only:
        long_rollouts.download_tokenizer()
    if isolation.is_inside():
        isolation.bring_loopback_up()
    elif (obstacle := isolation.obstacle()) is None:
        if not args.no_peer:
            install_peer(args.peer_python)
        sys.exit(isolation.rerun_inside())
    elif not args.no_peer:
        sys.exit(f"The peer starts Ray, so it runs only in a network namespace ({obstacle}). Try --no-peer.")
    # For the mock upstream and both products alike.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    print(f"Warming up, on {len(os.sched_getaffinity(0))} cores", file=sys.stderr)
    for product in [ROLLMESH] if args.no_peer else [ROLLMESH, PEER]:
        warm_up(product)
    for part in args.only:
        began = time.monotonic()
        Console().print(PARTS[part](args))
        print(f"The part '{part}' took {time.monotonic() - began:.0f} s\n", file=sys.stderr)


if __name__ == "__main__":
    main()
