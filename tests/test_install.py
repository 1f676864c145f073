"""The package as users install it, run from an empty folder."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.notebooks import run_notebook, write_notebook
from tests.support.project import REPOSITORY, Project

UV = Path(sys.executable).with_name("uv")
PINNED = ["--constraint", REPOSITORY / "constraints.txt"]
QUICK_START = ["ng_collect_rollouts", "+config_paths=[configs/quickstart.yaml]", "+output_jsonl_fpath=out.jsonl"]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([UV, "build", "--quiet", "--python", sys.executable, "--out-dir", folder, REPOSITORY], check=True)
    return next(folder.glob("*.whl"))


@pytest.fixture
def user(tmp_path):
    subprocess.run([UV, "venv", "--quiet", "--python", sys.executable, tmp_path / "venv"], check=True)
    (tmp_path / "work").mkdir()
    with Project(tmp_path / "work", tmp_path / "venv/bin") as project:
        yield project


def install(user, requirement):
    subprocess.run([UV, "pip", "install", "--quiet", "--python", user.bin / "python", *PINNED, requirement], check=True)


@pytest.mark.engines
@pytest.mark.parametrize("extra", ["local", "lora"])
def test_sglang_resolves_beside_the_trainer(wheel, extra):
    """NCCL needs both in one environment. The target is fixed, since SGLang lacks wheels for some platforms."""
    target = ["--python", sys.executable, "--python-version", "3.11", "--python-platform", "x86_64-manylinux_2_36"]
    resolved = subprocess.run(
        [UV, "pip", "compile", "--quiet", *target, "-"],
        input=f"{wheel}[sglang,{extra}]",
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    packages = set(re.findall(r"^(\S+)==", resolved.stdout, re.MULTILINE))
    assert {"sglang", "torch", "transformers"} <= packages
    assert "torch-memory-saver" in packages, "--enable-memory-saver needs it"


def test_the_base_install_has_no_torch_and_runs_a_hosted_model(user, wheel, upstream):
    install(user, wheel)
    assert not [name for name in ("torch", "transformers", "sympy") if any(user.bin.parent.glob(f"lib/*/*/{name}"))]
    refusal = user.run(*QUICK_START, status=2).stderr
    assert "pip install 'rollmesh[local]'" in refusal
    assert "pip install 'rollmesh[math]'" in refusal

    user.write(
        "env.yaml", {"policy_base_url": f"{upstream.origin}/v1", "policy_api_key": "k", "policy_model_name": "m"}
    )
    files = "responses_api_models/openai_model/configs/openai_model.yaml,configs/base/servers/weather.yaml"
    user.run("ng_collect_rollouts", f"+config_paths=[{files}]", "+output_jsonl_fpath=out.jsonl")
    user.assert_each_scored_once(5)


@pytest.mark.slow
def test_a_new_environment_on_the_base_install(user, wheel, upstream):
    install(user, wheel)
    printed = user.run("ng_init", "my-env").stdout
    [command] = re.findall(r"^  (ng_.*)", printed, re.MULTILINE)
    user.run(*shlex.split(command))
    assert [record["reward"] for record in user.records("results/my-env.jsonl")] == [1, 1, 0]
    user.run(*printed.rpartition("as: ")[2].split())

    user.env |= {"OPENAI_API_KEY": "k", "OPENAI_BASE_URL": f"{upstream.origin}/v1"}
    hosted = command.replace("my-env/scripted_model.yaml", re.search(r"(\S+) +a hosted one", printed)[1])
    assert (
        "warning" not in user.run(*shlex.split(hosted), "+policy_model_name=m", "+output_jsonl_fpath=out.jsonl").stderr
    )
    assert user.counts() == (3, 3, 0)


@pytest.mark.slow
def test_the_quick_start_from_a_wheel(user, wheel):
    install(user, f"{wheel}[quickstart]")
    user.run(*QUICK_START)
    assert user.counts() == (8, 8, 0)


CLASS_IN_MAIN = """
import rollmesh
from ng_core import Environment

class Short(Environment):
    def verify(self, response):
        return 0 < len(response.final_text.split()) <= self.task.words

result = rollmesh.evaluate(
    environment=Short,
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    tasks=[{"prompt": "Tell a long story.", "words": words} for words in (0, 4)],
    responses_create_params={"max_output_tokens": 4, "temperature": 0},
)
print(result.to_pandas().reward.tolist(), "site-packages" in rollmesh.__file__)
"""


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_class_in_a_script_and_in_a_kernel_from_a_wheel(user, wheel):
    install(user, f"{wheel}[local,notebook]")
    install(user, "nbclient")
    user.write("main.py", CLASS_IN_MAIN)
    assert user.run("python", "main.py").stdout == "[0.0, 1.0] True\n"
    [outputs] = run_notebook(user, write_notebook(user, CLASS_IN_MAIN))
    assert outputs[-1].text == "[0.0, 1.0] True\n"


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_quick_start_from_git_with_pip(user):
    """This installs the last commit, with whatever versions pip chooses."""
    install(user, "pip")
    requirement = f"rollmesh[quickstart] @ git+file://{REPOSITORY}"
    subprocess.run([user.bin / "pip", "install", "--quiet", requirement], check=True)
    user.run(*QUICK_START)
    assert user.counts() == (8, 8, 0)
