"""Our own processes get their settings, and a user's process that imports `rollmesh` keeps its own."""

import subprocess
import sys

import pytest

from tests.support.project import mesh, request


@pytest.mark.parametrize(("module", "changed"), [("ng_cli", True), ("rollmesh.collect.collector", False)])
def test_only_the_commands_tune_the_garbage_collector_on_import(module, changed):
    code = f"import gc; before = gc.get_threshold(); import {module}; print(gc.get_threshold() != before)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == str(changed)


def test_a_server_process_tunes_the_garbage_collector(project):
    source = """
        import gc, ng_core

        class Mine(ng_core.Environment):
            def verify(self, response): return gc.get_threshold()[0]
    """
    project.write("env.py", source)
    running = project.start_mesh(mesh({"mock_model": {}}, {"mine": {"entrypoint": "env.py"}}))
    assert request(f"{running.url('agent')}/run", {"responses_create_params": {"input": "Hi"}}).json["reward"] == 20_000
