"""Running a task's tests in the sandbox that an agent has left."""

import re
import secrets
from pathlib import Path

from resources_servers.hosting.sandbox_client import Sandbox
from resources_servers.hosting.sandbox_wire import broken
from resources_servers.terminal_bench.folders import Files, TaskFolder
from resources_servers.terminal_bench.results import Results, results_of

_HARBOR_RESULTS = "/logs/verifier"
_MAX_OUTPUT_BYTES = 100_000
# Counts a script's commands, so that each pytest run in it writes a report of its own.
_NUMBER_THE_RUNS = b"""
[ -z "${PYTEST_CURRENT_TEST-}" ] || return 0
export ROLLMESH_RUN=${ROLLMESH_RUN:-0}
set -T
trap ': $((++ROLLMESH_RUN)) "$_"' DEBUG
"""


async def run_tests(sandbox: Sandbox, task: TaskFolder, command: str | None, timeout: float) -> Results:
    # A folder with a new name, so that a process that the agent left does not know where to write.
    secret, tests = f"/results-{secrets.token_hex(8)}", task.tests
    files = _redirected(tests.files, secret)
    await make_folders(sandbox, "/tests", secret, _HARBOR_RESULTS)
    await sandbox.upload("/tests", files | {".rollmesh": _NUMBER_THE_RUNS})
    # pytest fills in the variables that are set, so the report of a run inside a test goes to another folder.
    reports = f"{secret}/$PYTEST_CURRENT_TEST"
    options = f"--junitxml={reports}/$ROLLMESH_RUN.xml --log-file={secret}/started"
    start = f"export PYTEST_ADDOPTS=\"$PYTEST_ADDOPTS \"'{options}' BASH_ENV=/tests/.rollmesh; . $BASH_ENV"
    outcome = await sandbox.run(
        tests.line(f"{start}; {command or tests.command}"),
        shell="agent" if task.tests_in_same_shell else "tests",
        user=tests.user,
        bashrc=not task.is_harbor,
        timeout=timeout,
        max_output_bytes=_MAX_OUTPUT_BYTES,
    )
    listing = await sandbox.run(f"cd '{reports}' && echo *.xml", shell="root", user="0", timeout=300)
    numbers = sorted(map(int, re.findall(r"(\d{1,9})\.xml", listing.output)))
    found = [await sandbox.download(f"{reports}/{number}.xml") for number in numbers]
    started, own = await sandbox.download(f"{secret}/started") is not None, None
    for name in ("reward.json", "reward.txt") if task.is_harbor else ():
        own = own or await sandbox.download(f"{_HARBOR_RESULTS if files == tests.files else secret}/{name}")
    # A test_command that calls pytest itself writes no reward file.
    expects_own = task.is_harbor and not (command and started)
    return results_of(outcome.output, outcome.exit_code is None, started, found, own, expects_own=expects_own)


async def make_folders(sandbox: Sandbox, *folders: str) -> None:
    """Empty, and open to every user."""
    names = " ".join(folders)
    outcome = await sandbox.run(f"rm -rf {names} && mkdir -p -m 777 {names}", shell="root", user="0", timeout=300)
    if outcome.exit_code != 0:
        raise broken(f"can't make {names}: {outcome.output}")


def _redirected(files: Files, folder: str) -> Files:
    """If the test script itself writes the reward, every file that names Harbor's folder gets ours instead."""
    old, script = _HARBOR_RESULTS.encode(), files.get("test.sh")
    if not (isinstance(script, Path) and old + b"/reward." in script.read_bytes()):
        return files
    paths = (path for entry in files.values() if isinstance(entry, Path) for path in (entry, *entry.rglob("*")))
    texts = {str(path.relative_to(script.parent)): path.read_bytes() for path in paths if path.is_file()}
    return files | {
        name: text.replace(old, folder.encode()) for name, text in texts.items() if old in text and b"\0" not in text
    }
