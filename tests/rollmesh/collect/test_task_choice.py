import shutil
from decimal import Decimal

import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

import rollmesh
from ng_core.datasets.options import DatasetOptions
from ng_core.datasets.reader import read_rows
from tests.support.project import Project, mesh
from tests.support.training import lines

# Task n passes in its first n rollouts of ten. Its format is right in the others.
COUNTING = """
    from collections import Counter
    from ng_core import Environment, Verdict

    seen = Counter()

    class Counting(Environment):
        def verify(self, response):
            seen[self.task.n] += 1
            passed = seen[self.task.n] <= self.task.n
            return Verdict(reward=passed, rewards={"format": 1 - passed}, note="the verifier's")
"""
ROWS = [{"text": f"task {n} é", "n": n, "note": "own", "reward": 7} for n in (10, 9, 0, 3, 1, 7)]


@pytest.fixture(scope="module")
def profiled(tmp_path_factory):
    with Project(tmp_path_factory.mktemp("profiled")) as project:
        project.write("env.py", COUNTING)
        project.write("mesh.yaml", mesh({"mock_model": {}}, {"mine": {"entrypoint": "env.py"}}))
        project.write("in.jsonl", [*ROWS[:2], ["unreadable"], *ROWS[2:]])
        sampling = ("+responses_create_params.temperature=0.3", "+prompt_template=Q: {text}")
        project.collect("+num_repeats=10", *sampling, status=1)
        yield project


def chosen(profiled, tmp_path, **options):
    target = tmp_path / "chosen.jsonl"
    rollmesh.export(profiled.folder / "out.jsonl", format="tasks", output_jsonl_fpath=target, **options)
    return [row["n"] for row in lines(target)]


def test_the_datasets_own_rows_in_order(profiled):
    shown = profiled.run("ng_export", "out.jsonl", "+export.format=tasks", "+export.pass_rate=[0.1,0.9]").stdout
    assert lines(profiled.folder / "out_tasks.jsonl") == [ROWS[1], *ROWS[3:]]
    for count in ("Written 4", "Pass rate above 0.9 1", "Pass rate below 0.1 1", "No scored rollout 1"):
        assert count in " ".join(shown.split())


@pytest.mark.parametrize(
    ("options", "tasks"),
    [
        ({"pass_rate": (0.1 + 0.2, 0.1 * 7)}, [3, 7]),
        ({"pass_rate": (0, 0)}, [0]),
        ({"pass_rate": (0.9, 1), "part": "format"}, [0, 1]),
        ({"pass_rate": (1, 1), "pass_reward": 0}, [10, 9, 0, 3, 1, 7]),
    ],
)
def test_ranges(profiled, tmp_path, options, tasks):
    assert chosen(profiled, tmp_path, **options) == tasks


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pass_rate": (0.9, 0.1)}, "the lower end and then the higher"),
        ({"pass_rate": (10, 90)}, "export.pass_rate"),
        ({"part": "fromat"}, "there are: format"),
        ({"min_reward": 1}, "don't apply to tasks"),
        ({"pass_rate": (0.4, 0.6)}, "nothing to export"),
    ],
)
def test_refusals(profiled, tmp_path, options, message):
    with pytest.raises((rollmesh.UsageError, rollmesh.RunError), match=message):
        chosen(profiled, tmp_path, **options)
    assert not (tmp_path / "chosen.jsonl").exists()


def test_only_an_earlier_choice_is_replaced(profiled, tmp_path):
    chosen(profiled, tmp_path)
    assert chosen(profiled, tmp_path, pass_rate=(1, 1), overwrite=True) == [10]
    (tmp_path / "chosen.jsonl").write_text('{"text": "my own row"}\n')
    with pytest.raises(rollmesh.UsageError, match="not as an export wrote it"):
        chosen(profiled, tmp_path, overwrite=True)
    shutil.copy(profiled.folder / "in.jsonl", tmp_path / "chosen.jsonl")
    with pytest.raises(rollmesh.UsageError, match="is the dataset of the run"):
        chosen(profiled, tmp_path, overwrite=True, input_jsonl_fpath=tmp_path / "chosen.jsonl")


def test_a_changed_dataset_is_refused(profiled, tmp_path):
    original = (profiled.folder / "in.jsonl").read_text().splitlines(keepends=True)
    for changed, message in ((original[::-1], "line 1 is not the row"), (original[:2], "has 2 rows")):
        (tmp_path / "in.jsonl").write_text("".join(changed))
        with pytest.raises(rollmesh.UsageError, match=message):
            chosen(profiled, tmp_path, input_jsonl_fpath=tmp_path / "in.jsonl")


@pytest.mark.slow
def test_rows_from_parquet_are_the_same_tasks_again(project):
    rows = [{"prompt": [{"role": "user", "content": "Half of 3?"}], "answer": Decimal("1.50")}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), project.folder / "in.parquet")
    servers = {"environment": "library_judge_math", "model": {"mock_model": {"replies": [r"\boxed{1.5}"]}}}
    first = rollmesh.evaluate(**servers, tasks=project.folder / "in.parquet", output_dir=project.folder / "first")
    exported = rollmesh.export(first, format="tasks")
    second = rollmesh.evaluate(**servers, tasks=exported.path, output_dir=project.folder / "second")
    [before], [after] = first.rollouts, second.rollouts
    assert before | {"response": 0, "_ng_timings": 0} == after | {"response": 0, "_ng_timings": 0}


@pytest.mark.slow
def test_pictures_are_found_from_another_folder(project):
    dataset = project.write("data/in.jsonl", [{"prompt": "<image> How many?", "image": "red.png", "answer": "1"}])
    Image.new("RGB", (4, 4), "red").save(dataset.with_name("red.png"))
    servers = {"environment": "library_judge_math", "model": {"mock_model": {"replies": ["1"]}}}
    result = rollmesh.evaluate(**servers, tasks=dataset, output_dir=project.folder / "results")
    [row] = read_rows(str(rollmesh.export(result, format="tasks").path), DatasetOptions())
    assert row.data["responses_create_params"] == result.rollouts[0]["responses_create_params"]
