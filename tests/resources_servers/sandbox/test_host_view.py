"""A project that lives under /usr, which bubblewrap shows."""

import shutil

import pytest

from tests.support.sandboxes import require, script


@pytest.mark.parametrize("place", ["/usr/src", "/usr/share/doc"])
def test_the_model_reads_neither_the_working_folder_nor_the_tasks(project, place):
    require("bubblewrap")
    require("namespaces")
    project.write("usr/app/env.yaml", "mesh_token: the-secret-token")
    project.write("usr/data/one/task.toml", "")
    project.write("usr/data/one/instruction.md", "Look around.")
    project.write("usr/data/one/solution/solve.sh", "the-secret-solution")
    project.write("usr/data/one/tests/test.sh", "echo 0 > /logs/verifier/reward.txt")
    model = {"mock_model": {"scripts": [script("", f"grep -rh secret {place}; ls {place}/..")]}}
    config = {"config_paths": ["configs/terminal.yaml"], "policy_model": {"responses_api_models": model}}
    project.write("usr/app/mesh.yaml", config | {"sandbox": {"provider": "bubblewrap"}})
    collect = f"+config_paths=[mesh.yaml] +input_jsonl_fpath=../data +output_jsonl_fpath={project.folder}/out.jsonl"
    inside = f'mount --bind usr {place} && cd {place}/app && exec "$0" {collect}'
    project.run(shutil.which("unshare"), "--mount", "sh", "-c", inside, project.bin / "ng_collect_rollouts")
    [seen] = [turn["content"] for turn in project.records()[0]["trajectory"] if turn["type"] == "observation"]
    assert "secret" not in seen and place.rpartition("/")[2] in seen.split()
