"""Many rollouts at once, and many rows."""

import sys
import time
from argparse import Namespace

import psutil
from rich.table import Table

from benchmarks.figures import Figure, table
from benchmarks.processes import descendants, log_of, peak_bytes, started, timed
from benchmarks.products import PEER, ROLLMESH
from benchmarks.workload import Collection, mesh, upstream, upstream_counts

DELAY_SECONDS = 20
# The peer would need many minutes to finish.
PEER_SECONDS = 3 * DELAY_SECONDS


def in_flight(args: Namespace) -> Table:
    def most() -> Figure:
        return Figure("Most calls in flight upstream", upstream_counts()["most_at_once"], 0, more_is_better=True)

    count, theirs = args.at_once, None
    with upstream(DELAY_SECONDS), mesh(ROLLMESH), Collection(ROLLMESH, count, count).checked() as command:
        seconds = timed(ROLLMESH, command)
        ours = [most(), Figure("Whole command (s)", seconds, 1)]
    if not args.no_peer:
        with (
            upstream(DELAY_SECONDS),
            mesh(PEER),
            started(PEER, command := Collection(PEER, count, count).command()) as peer,
        ):
            time.sleep(PEER_SECONDS)
            if peer.poll():
                print(f"{PEER.name} failed before it was stopped; see {log_of(PEER, command)}", file=sys.stderr)
            theirs = [most()]
    caption = f"All of ours were scored, and no model call was repeated. The peer is stopped after {PEER_SECONDS} s"
    return table(f"{count:,} rollouts at once, {DELAY_SECONDS} s for each model call", caption, ours, theirs)


def memory(args: Namespace) -> Table:
    few, many = _peaks(args.rows // 10, args.parallel), _peaks(args.rows, args.parallel)
    result = Table("", title="Peak resident memory (MB)", caption="Rollmesh alone: the peer would need over an hour")
    for heading in (f"{args.rows // 10:,} rows", f"{args.rows:,} rows", "Growth"):
        result.add_column(heading, justify="right")
    for name, before in few.items():
        result.add_row(name, f"{before / 1e6:.1f}", f"{many[name] / 1e6:.1f}", f"{many[name] / before - 1:+.1%}")
    return result


def _peaks(rows: int, parallel: int) -> dict[str, int]:
    with upstream():
        mock = descendants()
        with mesh(ROLLMESH), Collection(ROLLMESH, rows, parallel).checked() as command:
            collector = 0
            with started(ROLLMESH, command) as process:
                while process.poll() is None:
                    collector = max(collector, peak_bytes(process.pid))
                    time.sleep(0.02)
                if process.returncode:
                    sys.exit(f"{command[0]} failed; see {log_of(ROLLMESH, command)}")
            servers = {_name(server): peak_bytes(server.pid) for server in descendants() - mock}
    return {command[0]: collector, **dict(sorted(servers.items()))}


def _name(process: psutil.Process) -> str:
    """A server's last argument is its key."""
    return "ng_run" if process.parent() == psutil.Process() else str(process.cmdline()[-1])
