"""A server process's first steps: tie its life to the launcher's, and only then import anything heavy.

The launcher writes one line of JSON to stdin, which keeps secrets out of the arguments and the environment,
and holds the pipe open. The process reports on stdout and logs to stderr.
"""

import json
import os
import select
import signal
import sys
import threading

from rollmesh.tuning import relax_gc


def die_with_launcher(lifeline: int) -> None:
    """Kill this process group, and so whatever the server starts, when the other end of `lifeline` closes."""
    from ng_core.lifeline import kill_on_close  # It loads pydantic, which has to follow relax_gc.

    kill_on_close(lifeline, os.getpgrp())

    def watch() -> None:
        select.select([lifeline], [], [])
        os.killpg(0, signal.SIGKILL)

    # For other systems, and for a launcher that died before the line above.
    threading.Thread(target=watch, name="lifeline", daemon=True).start()


def main() -> None:
    relax_gc()
    # In a Slurm job Ray has it blocked, and all that a server starts would inherit that.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    orders = json.loads(sys.stdin.buffer.readline())
    lifeline = os.dup(0)
    reports = os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    die_with_launcher(lifeline)

    from rollmesh.launch.serving import serve

    # Not sys.exit, which would wait for the thread of a tool that is still running.
    os._exit(serve(orders, reports))


if __name__ == "__main__":
    main()
