"""The API in a real Jupyter kernel, and the manual's examples."""

import re
import shutil

import nbformat
import psutil
import pytest
from jupyter_client.manager import start_new_kernel

import rollmesh
from tests.support.notebooks import run_notebook
from tests.support.project import REPOSITORY, alive, wait_for

EXAMPLE = REPOSITORY / "examples/from_a_class_to_a_curve.ipynb"
MANUAL = REPOSITORY / "docs/python.md"


def test_the_example_stores_no_outputs():
    assert [cell for cell in nbformat.read(EXAMPLE, 4).cells if cell.get("outputs")] == []


@pytest.mark.training
@pytest.mark.slow
def test_the_example_goes_from_a_class_to_a_curve(project, guesser):
    project.env |= {"EXAMPLE_MODEL": str(guesser), "EXAMPLE_STEPS": "2"}
    *_, table, progress, curve, comparison = run_notebook(project, shutil.copy(EXAMPLE, project.folder))
    assert "<th>reward</th>" in table[0].data["text/html"]
    assert "step 2, reward_mean" in "".join(output.text for output in progress)
    assert curve[-1].data["application/vnd.plotly.v1+json"]["layout"]["yaxis"]["title"]["text"] == "reward_mean"
    assert comparison[0].text.startswith("Held-out reward")
    scored = [rollmesh.load(folder).metrics["scored"] for folder in project.folder.glob("results/evaluation_*")]
    assert scored == [64, 64]


@pytest.mark.slow
def test_an_interrupted_kernel_has_no_servers_and_goes_on(project):
    definition = """
import asyncio, os, rollmesh
from ng_core import Environment

class Held(Environment):
    async def verify(self, response):
        while self.task.n and not os.path.exists("go"):
            await asyncio.sleep(0.05)
        return 1
"""
    call = """
tasks = [{"prompt": "Hi", "n": n} for n in range(2)]
rollmesh.evaluate(environment=Held, model={"mock_model": {}}, tasks=tasks, output_jsonl_fpath="out.jsonl")
"""
    env = project.env | {"IPYTHONDIR": str(project.folder / "ipython")}
    manager, kernel = start_new_kernel(startup_timeout=120, cwd=project.folder, env=env)

    def run(code):
        return kernel.execute(code, reply=True, stop_on_error=False, timeout=120)["content"]

    try:
        assert run(definition)["status"] == "ok"
        kernel.execute(call, stop_on_error=False)
        wait_for(project.lines_so_far, 120)
        servers = psutil.Process(manager.provisioner.pid).children(recursive=True)
        manager.interrupt_kernel()
        assert kernel.get_shell_msg(timeout=120)["content"]["ename"] == "KeyboardInterrupt"
        assert (len(servers), alive(servers)) == (3, [])

        assert run(definition.replace("return 1", "return 0"))["status"] == "ok"
        assert "environment.class (SHA-256) was" in run(call)["evalue"]
        project.write("go", "")
        assert run(definition)["status"] == run(call)["status"] == "ok"
        project.assert_each_scored_once(2)
    finally:
        kernel.stop_channels()
        manager.shutdown_kernel(now=True)


def test_every_public_name_is_in_the_manual():
    assert [name for name in rollmesh.__all__ if not re.search(rf"`{name}\b", MANUAL.read_text())] == []


@pytest.mark.slow
@pytest.mark.training
def test_the_manuals_examples_run(project, guesser):
    code = "\n".join(re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL))
    project.write("main.py", code.replace("Qwen/Qwen3-4B", str(guesser)).replace("max_steps=20", "max_steps=1"))
    project.run("python", "main.py")
    assert rollmesh.load(project.folder / "results/counter.jsonl").metrics["scored"] == 32
    assert rollmesh.load(project.folder / "results/counter_run").final
