import pkgutil
import tomllib

import pytest
from typer.testing import CliRunner

from tests.support.project import REPOSITORY, mesh


def test_every_command_tells_its_version():
    package = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    for command in package["scripts"].values():
        result = CliRunner().invoke(pkgutil.resolve_name(command), ["--version"])
        assert (result.exit_code, result.output) == (0, f"rollmesh {package['version']}\n")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("ng_train +input_jsonl_fpath=in.jsonl", "ng_train does not use this setting; did you mean 'train_fpath'?"),
        ("ng_collect_rollouts +max_steps=4", "max_steps: ng_collect_rollouts does not use this setting"),
        ("ng_run +limit=4", "limit: ng_run does not use this setting"),
        ("ng_reverify out.jsonl +num_repeats=4", "num_repeats: ng_reverify does not use this setting"),
    ],
)
def test_a_typed_setting_that_the_command_would_ignore_is_refused(project, command, message):
    project.write("mesh.yaml", mesh())
    assert message in project.run(*command.split(), "+config_paths=[mesh.yaml]", status=2).stderr


def test_a_file_may_hold_other_commands_settings_and_use_any_as_a_variable(project):
    project.write("mesh.yaml", mesh(agent={"max_steps": "${max_steps}"}, trial_name="first"))
    project.prompts(1)
    project.collect("+max_steps=1")
    assert project.records()[0]["termination"] == "max_steps"
