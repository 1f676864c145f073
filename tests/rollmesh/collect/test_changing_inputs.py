"""A run keeps no reward from a file or module that has changed since it began."""

import pytest

from tests.support.project import mesh, wait_for

pytestmark = pytest.mark.lifecycle
ENVIRONMENT = """
    import importlib, sys, time
    from pathlib import Path
    from ng_core import Environment, EnvironmentConfig
    import eager

    class Config(EnvironmentConfig):
        folder: Path = Path("data")

    class Mine(Environment):
        config: Config

        def verify(self, response):
            while self.task.n >= 2 and not Path("go").exists():
                time.sleep(0.02)
            import lazy
            sys.path.insert(0, str(Path(__file__).parent / "vendor"))
            import vendored
            importlib.import_module(".dynamic", "package")
            Path("answer.py").write_text(f"N = {self.task.n}")
            importlib.invalidate_caches()
            importlib.import_module("ans" + "wer")
            gold = int((self.config.folder / "gold.txt").read_text())
            return 1 / gold if self.task.n == 3 else gold
"""
MODULES = ("eager.py", "lazy.py", "vendor/vendored.py", "package/__init__.py", "package/dynamic.py")
CONFIG = mesh({"mock_model": {}}, {"mine": {"entrypoint": "env.py"}})


def write_environment(project):
    project.write("env.py", ENVIRONMENT)
    project.write("mesh.yaml", CONFIG)
    project.prompts(4)
    for name in MODULES:
        project.write(name, "")
    return project.write("data/gold.txt", "1")


def test_an_edit_stops_the_run_and_it_resumes_with_the_files_and_modules_that_it_began_with(project):
    gold = write_environment(project)
    collector = project.start_collector()
    wait_for(lambda: project.lines_so_far() == 2)
    gold.write_text("0")
    project.write("go", "")
    assert f"env.folder has changed: {gold}" in collector.ends_with(1).stderr
    assert [record["reward"] for record in project.records()] == [1, 1]
    assert not any("response" in failure for failure in project.failures())

    gold.write_text("1")
    edited = [project.write(name, "# edited") for name in ("vendor/vendored.py", "package/dynamic.py")]
    refusal = project.collect(status=2).stderr
    for module in edited:
        assert f"env.the module in {module.relative_to(project.folder)} has changed" in refusal
        module.write_text("")
    project.collect()
    project.assert_each_scored_once(4)


def test_a_running_mesh_refuses_a_run_once_what_it_may_still_read_has_changed(project):
    gold = write_environment(project)
    project.write("go", "")
    running = project.start_mesh(CONFIG)
    project.collect("+output_jsonl_fpath=data/first.jsonl", "+limit=1", via=running)
    gold.touch()
    project.write("eager.py", "# The server has this in memory.")
    project.collect("+limit=2", via=running)

    edited = [project.write(name, "0") for name in ("data/gold.txt", "lazy.py", "vendor/vendored.py")]
    refusal = project.collect(via=running, status=2).stderr
    assert [file for file in edited if f"has changed: {file}" not in refusal] == []
    assert project.lines_so_far() == 2
