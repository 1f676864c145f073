import pytest

from resources_servers.terminal_bench.scripts import read_script, without_uv_project

UV = """
apt-get install -y curl  # then run pytest
source $HOME/.local/bin/env
uv venv -p 3.11 .testing
source .testing/bin/activate
uv pip install pytest==8.4.1 pytest-timeout
uv run pytest $TEST_DIR/test_outputs.py -rA
"""


def test_a_script_with_an_environment_of_its_own():
    reading = read_script(UV)
    assert (reading.made, reading.tool_folders, reading.has_own_uv_environment) == ([".testing"], [], True)
    assert not (reading.loads_from_workdir or reading.pytest_elsewhere)
    assert "uv run --no-project pytest" in without_uv_project(UV)


@pytest.mark.parametrize(
    ("script", "elsewhere", "from_workdir"),
    [
        ("uvx --with pytest \\\n -w pytest-json-ctrf==0.3 \\\n pytest /tests/test_a.py", False, False),
        ("pip install pytest && python3 -u -m pytest /tests", False, True),
        ("cp /tests/*.py tests/; pytest tests/", True, False),
        ("/opt/env/bin/pytest -rA /app/tests", True, False),
        ("uv init; uv add pytest; uv run pytest /tests", False, True),
    ],
)
def test_where_a_script_loads_from(script, elsewhere, from_workdir):
    reading = read_script(script)
    assert (reading.pytest_elsewhere, reading.loads_from_workdir) == (elsewhere, from_workdir)


def test_environments_that_a_script_only_uses_are_its_tool_folders():
    assert read_script(". ./venv/bin/activate; /opt/env/bin/pytest").tool_folders == ["/opt/env/bin", "venv/bin"]
