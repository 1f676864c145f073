"""The shipped compose.yaml in a copy of the checkout, with the commands of docs/deployment.md."""

import json
import os
import shutil

import pytest

from resources_servers.sandbox.compose.program import find_compose
from tests.support.containers import run, trusting_base
from tests.support.models import SMOL, Reference
from tests.support.project import REPOSITORY
from tests.support.sandboxes import require_compose_2
from tests.support.training import lines

pytestmark = [pytest.mark.docker, pytest.mark.slow, pytest.mark.timeout(5400)]
DATA = "resources_servers/library_judge_math/data/example.jsonl"
RUN = "trainer:/results/training/trial"
# Steps that two cores take in seconds. Replies this short earn nothing, so the entropy term moves the weights.
SMALLER = {
    "policy_model": {"max_new_tokens": 16},
    "trainer": {"groups_per_step": 1, "group_size": 2, "entropy_coefficient": 0.1, "learning_rate": 1e-5},
}
# What Triton does at its first kernel, and what torch.compile needs besides.
COMPILE = """
import shutil, torch
from triton.runtime.build import compile_module_from_src
source = '#include <Python.h>\\nstatic PyModuleDef m = {PyModuleDef_HEAD_INIT, "probe"};\\n'
source += 'PyMODINIT_FUNC PyInit_probe(void) { return PyModule_Create(&m); }'
print(compile_module_from_src(source, "probe").__name__, bool(shutil.which("g++")), bool(torch.version.cuda))
"""


@pytest.fixture
def compose(project, tmp_path_factory):
    def compose(*arguments):
        return run(find_compose(), *arguments, cwd=project.folder, env=project.env)

    require_compose_2()
    for name in run("git", "ls-files", cwd=REPOSITORY).splitlines():
        (project.folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(REPOSITORY / name, project.folder / name)
    project.folder.chmod(0o755)
    project.write("env.yaml", SMALLER)
    # The judge is off. Were it asked, it would have neither a provider's address nor a name server.
    project.write("compose.override.yaml", {"services": {"judge_model": {"dns": ["127.0.0.1"]}}})
    project.env["OPENAI_BASE_URL"] = "http://127.0.0.1:9/v1"
    with trusting_base(tmp_path_factory.mktemp("base")) as base:
        project.env |= {"NG_BASE_IMAGE": base, "COMPOSE_PROJECT_NAME": base}
        try:
            yield compose
        finally:
            print(compose("--profile", "train", "logs", "--no-color", "--tail=60"))
            compose("--profile", "train", "down", "--volumes", "--timeout=1")


def test_it_trains_in_the_full_image_and_resumes_after_a_stop(project, compose):
    def inspect(service):
        return json.loads(run("docker", "inspect", compose("ps", "--all", "--quiet", service).strip()))[0]

    def steps():
        compose("cp", f"{RUN}/metrics.jsonl", "metrics.jsonl")
        return [row for row in lines(project.folder / "metrics.jsonl") if "step_seconds" in row]

    compose("up", "--wait")
    project.env["NG_MESH_TOKEN"] = compose("exec", "-T", "head_server", "cat", "/token/rollmesh/mesh_token").strip()
    project.run("ng_collect_rollouts", "+output_jsonl_fpath=out.jsonl")
    tasks = project.lines_so_far(DATA)
    assert project.counts() == (tasks, tasks, 0)
    assert compose("exec", "-T", "policy_model", "python3", "-c", COMPILE).split() == ["probe", "True", "True"]

    compose("--profile", "train", "up", "--detach", "trainer")
    has_two_rows = "until [ $(grep -s step_seconds /results/*/*/metrics.jsonl | wc -l) -ge 2 ]; do sleep 0.5; done"
    compose("exec", "-T", "trainer", "sh", "-c", has_two_rows)
    compose("--profile", "train", "stop", "trainer")
    stopped_at = len(steps())
    assert 2 <= stopped_at < 10
    compose("--profile", "train", "up", "trainer")
    trainer = inspect("trainer")
    assert (trainer["State"]["ExitCode"], trainer["RestartCount"]) == (0, 0)
    assert f"checkpoints/step_{stopped_at}" in compose("logs", "trainer").partition("resuming from")[2].split()[0]
    assert [(row["step"], row["failed"]) for row in steps()] == [(step, 0) for step in range(1, 11)]
    assert max(row["logprob_abs_diff"] for row in steps()) < 1e-3
    compose("cp", f"{RUN}/final", "model")
    trained, first = (Reference(model).model.state_dict() for model in (project.folder / "model", SMOL))
    assert min((trained[name] - first[name]).abs().max() for name in first) > 1e-5

    policy = inspect("policy_model")
    mounted = {mount["Source"] for mount in trainer["Mounts"] + policy["Mounts"] if mount["Type"] == "bind"}
    assert mounted == {str(project.folder / DATA), os.environ.get("SSL_CERT_FILE", os.devnull)}
    layers = [json.loads(run("docker", "inspect", each["Image"]))[0]["RootFS"]["Layers"] for each in (trainer, policy)]
    # They differ only in their extras and in the two layers of the source.
    assert len(set(layers[0]) - set(layers[1])) <= 3
