"""The manual's configs for Claude Code and Codex, with the real programs in Docker."""

import re
import shlex
import subprocess
import sys

import pytest

from tests.support.catalogues import UV
from tests.support.project import REPOSITORY
from tests.support.sandboxes import BASE, require

PAGE = (REPOSITORY / "docs/command-agent.md").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("heading", "call"),
    [
        ("Claude Code", {"name": "Bash", "arguments": {"command": "echo 1 > score"}}),
        ("Codex", {"name": "exec_command", "arguments": {"cmd": "echo 1 > score"}}),
    ],
)
def test_it_solves_a_task(project, heading, call):
    require("docker")
    install, config = re.findall(r"```\w+\n(.*?)```", PAGE.partition(f"### {heading}\n")[2], re.DOTALL)[:2]
    subprocess.run([*UV, *shlex.split(install), "--python", sys.executable], check=True)
    project.write("harness.yaml", config)
    model = {"responses_api_models": {"mock_model": {"replies": [{"tool_calls": [call]}, "Done."]}}}
    sandbox = {"provider": "docker", "images": {"*": BASE}}
    offline = {"network_build": False, "network_tests": False}
    own = {"policy_model": model, "sandbox": sandbox, "terminal_bench": offline}
    project.write("mesh.yaml", {"config_paths": ["harness.yaml"], **own})
    project.write("tasks/score/task.toml", "")
    project.write("tasks/score/instruction.md", "Write a score.")
    project.write("tasks/score/tests/test.sh", "cat score > /logs/verifier/reward.txt")
    project.collect("+input_jsonl_fpath=tasks")
    [row] = project.records()
    assert (row["reward"], row["exit_code"], row["withheld"]) == (1, 0, {})
    assert "Write a score." in str(row["response"]["last_call"])
