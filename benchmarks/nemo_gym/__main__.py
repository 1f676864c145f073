"""Write docs/catalogues/nemo-gym-servers.md:  python -m benchmarks.nemo_gym PYTHON [SERVER ...]

With servers named, it prints their outcomes and writes no page. It runs in a network that has only loopback.
"""

import argparse
import json
import shutil
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

from benchmarks import isolation
from benchmarks.nemo_gym.page import page
from benchmarks.nemo_gym.trial import Outcome, try_server
from ng_core.config.nemo_gym.package import Package, find_package
from resources_servers.nemo_gym.catalogue import servers_of

PAGE = Path(__file__).parents[2] / "docs/catalogues/nemo-gym-servers.md"


def outcome_of(package: Package, server: str, folder: Path) -> Outcome:
    """A server that has been tried in this folder is not tried again."""
    saved = folder / f"{server}.json"
    if not saved.exists():
        shutil.rmtree(folder / server, ignore_errors=True)
        saved.write_text(json.dumps(asdict(try_server(package, server, folder / server))))
    print(saved.read_text(), flush=True)
    return Outcome(**json.loads(saved.read_text()))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="an interpreter with the packages of tests/support/catalogues/nemo_gym_all.txt")
    parser.add_argument("servers", nargs="*")
    parser.add_argument("--folder", type=Path, help="keeps each server's logs and outcome, so that a sweep can resume")
    parser.add_argument("--page", type=Path, default=PAGE)
    arguments = parser.parse_args()
    if not isolation.is_inside():
        if obstacle := isolation.obstacle():
            sys.exit(f"Some servers start Ray, so they run in a network namespace: {obstacle}")
        return isolation.rerun_inside()
    isolation.bring_loopback_up()
    package = find_package(arguments.python)
    with tempfile.TemporaryDirectory() as temporary:
        folder = arguments.folder or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        outcomes = [outcome_of(package, server, folder) for server in arguments.servers or servers_of(package)]
    if not arguments.servers:
        arguments.page.write_text(page(package, outcomes))
    return 0


if __name__ == "__main__":
    sys.exit(main())
