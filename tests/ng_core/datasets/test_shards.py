import json

import pyarrow
import pyarrow.parquet
import pytest

from ng_core.datasets.options import DatasetOptions
from ng_core.datasets.reader import read_rows
from ng_core.protocol.errors import UsageError


@pytest.fixture
def rows_of(tmp_path, monkeypatch):
    """Writes files that each have one row, whose question is the file's name, and reads the source."""
    monkeypatch.chdir(tmp_path)

    def rows_of(source, names, **options):
        for name in names:
            file = tmp_path / "data" / name
            file.parent.mkdir(parents=True, exist_ok=True)
            if file.suffix == ".parquet":
                pyarrow.parquet.write_table(pyarrow.table({"question": [name]}), file)
            else:
                file.write_text(json.dumps({"question": name}))
        return list(read_rows(source, DatasetOptions(**options)))

    return rows_of


@pytest.mark.parametrize("source", ["data", "data/", "data/part-*.parquet", "**/part-*"])
def test_shards_are_read_whole_and_in_order(rows_of, source):
    rows = rows_of(source, ["part-10.parquet", "part-2.parquet", "README.md", "_SUCCESS", ".cache/old.parquet"])
    assert [(row.line, row.data["question"]) for row in rows] == [(1, "part-2.parquet"), (2, "part-10.parquet")]


def test_a_split_is_chosen(rows_of):
    rows = rows_of("data", ["train-0.jsonl", "test/0.jsonl", "test/1.jsonl"], dataset_split="test")
    assert [row.data["question"] for row in rows] == ["test/0.jsonl", "test/1.jsonl"]


def test_a_word_inside_a_name_is_no_split(rows_of):
    names = ["algebra.jsonl", "unit_test_writing.jsonl"]
    assert [row.data["question"] for row in rows_of("data", names)] == names


def test_a_partitions_column_is_in_its_rows(rows_of):
    rows = rows_of("data", ["level=very%20hard/0.parquet"])
    assert rows[0].data["level"] == "very hard"


def test_a_bad_row_names_its_shard(rows_of, tmp_path):
    rows_of("data", ["0.jsonl"])
    (tmp_path / "data/1.jsonl").write_text("\n{broken\n")
    row = rows_of("data", [])[1]
    assert row.line == 2 and row.error.startswith("1.jsonl:2: not valid JSON")


@pytest.mark.parametrize(
    ("source", "names", "message"),
    [
        ("data", ["train-0.parquet", "test-0.parquet"], "splits test, train; choose one with dataset_split"),
        ("data", ["math_train_hard.jsonl", "math_test_hard.jsonl"], "splits test, train"),
        ("data", ["a.jsonl", "my_test_set.jsonl"], "my_test_set.jsonl looks like the split test, and a.jsonl names"),
        ("data", ["a.jsonl", "test/unit_test_writing.jsonl"], "looks like the split test"),
        ("data", ["a.parquet", "a.jsonl"], "two formats"),
        ("data", ["notes.md"], "no data file"),
        ("data/*.csv", ["a.jsonl"], "no file matches"),
    ],
)
def test_an_unclear_folder_is_refused(rows_of, source, names, message):
    with pytest.raises(UsageError, match=message):
        rows_of(source, names)
