"""What `ng_dump_config` prints loads again, and means the same."""

import pytest

from ng_core.config.dump import to_explained_yaml, to_yaml
from ng_core.config.load import load_config
from ng_core.config.standalone import loadable_dump
from tests.support.project import REPOSITORY, mesh

DUMP = "+config_paths=[elsewhere/dump.yaml]"


def dump(project, *arguments):
    config = load_config(arguments)
    assert not config.errors
    project.write("elsewhere/dump.yaml", to_yaml(loadable_dump(config)))
    return config


@pytest.mark.parametrize("file", sorted(REPOSITORY.glob("configs/*.yaml")), ids=lambda file: file.name)
def test_shipped_configs(project, file):
    if load_config([f"+config_paths=[{file}]"]).errors:
        pytest.skip("it is a fragment")
    first = dump(project, f"+config_paths=[{file}]")
    again = load_config([DUMP])
    assert [problem.message for problem in again.problems] == [problem.message for problem in first.problems]
    for key, spec in first.servers.items():
        assert again.servers[key].launch_fields() == spec.launch_fields()


def test_paths_variables_and_literal_text(project):
    project.write(
        "own/env.py", "from ng_core import Environment\nclass E(Environment):\n  def verify(self, response): ..."
    )
    data = project.write("own/tasks.jsonl", "")
    model = {"mock_model": {"replies": [r"\${x} \\\${y}", "${limits}", "${this_dir:}/a"]}}
    project.write(
        "own/mesh.yaml", mesh(model, {"e": {"entrypoint": "env.py"}}, limits="z", input_jsonl_fpath="tasks.jsonl")
    )
    first = dump(project, "+config_paths=[own/mesh.yaml]", "+explain=true", "+max_config_bytes=100000")
    project.write("explained.yaml", to_explained_yaml(loadable_dump(first), first.tree))
    for again in (load_config([DUMP]), load_config(["+config_paths=[explained.yaml]"])):
        assert again.problems == []
        assert again.servers["model"].fields["replies"] == ["${x} \\${y}", "z", f"{project.folder}/own/a"]
        assert again.settings.input_jsonl_fpath == str(data)


def test_a_masked_secret_must_be_given_again(project):
    secrets = project.write("env.yaml", {"policy_api_key": "canary", "policy_base_url": "http://127.0.0.1:1/v1"})
    project.write("mesh.yaml", mesh({"openai_model": {"model": "m", "extra_body": {"stop": "***"}}}))
    dump(project, "+config_paths=[mesh.yaml]")
    assert load_config([DUMP]).servers["model"].valid.openai_api_key.get_secret_value() == "canary"
    secrets.unlink()
    [problem] = load_config([DUMP]).problems
    assert "model.openai_api_key: has *** for a secret; give this value again" in str(problem)
    assert load_config([DUMP, "+model.api_key=new"]).problems == []
