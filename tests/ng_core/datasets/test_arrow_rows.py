import io
import json
import sys
from datetime import date, timedelta
from decimal import Decimal

import pyarrow
import pyarrow.parquet
import pytest

from ng_core.datasets.options import DatasetOptions
from ng_core.datasets.reader import read_rows
from ng_core.protocol.errors import UsageError


def parquet(**columns):
    content = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), content, row_group_size=200)
    return content.getvalue()


def test_parquet_values_become_json(read):
    content = parquet(
        prompt=[[{"role": "user", "content": "2+2?"}]],
        reward_model=[{"ground_truth": Decimal("4.50")}],
        day=[date(2024, 2, 1)],
        at=pyarrow.array([1_000_001_001], pyarrow.timestamp("ns")),
        took=[timedelta(minutes=1)],
        blobs=[[b"text", b"\xff"]],
        scores=[[0.5, float("nan"), float("-inf")]],
        counts=pyarrow.array([[(1, 2**64 - 1)]], pyarrow.map_(pyarrow.int8(), pyarrow.uint64())),
    )
    assert read("a.parquet", content)[0].data == {
        "prompt": [{"role": "user", "content": "2+2?"}],
        "reward_model": {"ground_truth": "4.50"},
        "day": "2024-02-01",
        "at": "1970-01-01T00:00:01.000001",
        "took": 60.0,
        "blobs": ["text", "/w=="],
        "scores": [0.5, None, "-inf"],
        "counts": {"1": 2**64 - 1},
        "responses_create_params": {"input": [{"role": "user", "content": "2+2?"}]},
        "expected_answer": "4.50",
    }


def test_parquet_rows_are_numbered_and_fail_alone(read):
    questions = [{150: None, 250: "x" * 200}.get(number, "q") for number in range(1, 501)]
    days = pyarrow.array([2**30 if number == 300 else 0 for number in range(1, 501)], pyarrow.date32())
    rows = read("a.parquet", parquet(question=questions, answer=range(1, 501), day=days), max_row_bytes=100)
    assert [row.line for row in rows] == list(range(1, 501))
    assert all(row.line == row.data["expected_answer"] for row in rows if row.data)
    assert {row.line: row.error[:13] for row in rows if row.error} == {
        150: "no prompt: 'q",
        250: "the row is lo",
        300: "a value can't",
    }


CARD = """---
configs:
- config_name: main
  data_files: [{split: train, path: train.jsonl}, {split: test, path: test.jsonl}]
- config_name: small
  data_files: [{split: test, path: test.jsonl}]
---
"""


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Reads through the real library, offline, with a clone of owner/sums in the working folder."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.chdir(tmp_path)
    clone = tmp_path / "owner" / "sums"
    clone.mkdir(parents=True)
    (clone / "README.md").write_text(CARD)
    for split in ("train", "test"):
        rows = (json.dumps({"question": f"{split} {number}", "answer": number}) for number in range(2))
        (clone / f"{split}.jsonl").write_text("\n".join(rows))
    return lambda source, **options: list(read_rows(source, DatasetOptions(**options)))


def test_a_hub_dataset_by_subset_and_split(hub):
    rows = hub("hf://owner/sums", dataset_subset="main", dataset_split="test")
    assert [(row.line, row.data["question"], row.data["expected_answer"]) for row in rows] == [
        (1, "test 0", 0),
        (2, "test 1", 1),
    ]
    assert hub("hf://datasets/owner/sums", dataset_subset="small") == rows


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("hf://owner/sums", {}, "'main', 'small'.*dataset_subset"),
        ("hf://owner/sums", {"dataset_subset": "main"}, "splits train, test.*dataset_split"),
        ("hf://owner/sums", {"dataset_subset": "main", "dataset_split": "dev"}, "dev.*'train', 'test'"),
        ("other/sums-v1.0", {}, "not a file, and Hugging Face can't load it: Couldn't reach"),
    ],
)
def test_hub_mistakes_name_the_choices(hub, source, options, message):
    with pytest.raises(UsageError, match=message):
        hub(source, **options)


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(UsageError, match=r"pip install 'rollmesh\[hub\]'"):
        next(read_rows("hf://owner/sums", DatasetOptions()))
