import json

import pyarrow
import pyarrow.parquet
import pytest

from ng_core.datasets.options import DatasetOptions
from ng_core.datasets.python_rows import row_as_json
from ng_core.datasets.reader import read_rows
from ng_core.datasets.tasks import PARAMS, normalise
from tests.support.pictures import file_of, noise, png_that_claims, url_of

NAMES = {url_of(seed): seed for seed in range(3)}


def read(folder, row, **options):
    for seed in range(3):
        noise(seed).save(folder / f"{seed}.png")
    noise(0).save(folder / "00017", "PNG")
    (folder / "rows.jsonl").write_text(row_as_json(row, "a row"))
    [found] = read_rows(str(folder / "rows.jsonl"), DatasetOptions(**options))
    return found


def shown(row):
    """The last message, with each picture as its seed."""
    assert row.error is None
    last = row.data[PARAMS]["input"][-1]
    return [part.get("text") or NAMES[part["image_url"]] for part in last.get("content") or last["output"]]


def asking(*parts):
    return [{"role": "user", "content": list(parts)}]


TEXT = {"type": "text", "text": "What?"}


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "Is <image> like <image>?", "images": ["1.png", "0.png"]}, ["Is ", 1, " like ", 0, "?"]),
        (
            {"question": "<image 2><image 1>", "image_1": "0.png", "image_2": "1.png", "image_3": None},
            [1, 0],
        ),
        ({"prompt": "What?", "image": "2.png"}, [2, "What?"]),
        ({"prompt": "What?", "image": "00017"}, [0, "What?"]),
        ({"prompt": "What?", "images": '["1.png", "0.png"]'}, [1, 0, "What?"]),
        ({"prompt": "What?", "image": noise(1)}, [1, "What?"]),
        ({"prompt": "What?", "image_url": url_of(1)}, [1, "What?"]),
        ({"prompt": "What?", "images": [{"image": "1.png"}, {"path": "2.png"}]}, [1, 2, "What?"]),
        ({"conversations": [{"from": "human", "value": "<image>\nWhat?"}], "image": "0.png"}, [0, "\nWhat?"]),
        ({"prompt": asking(TEXT, {"type": "image"}), "images": ["0.png"]}, ["What?", 0]),
        ({"prompt": asking({"type": "image", "image": "2.png"}, TEXT)}, [2, "What?"]),
        ({"prompt": asking({"type": "image_url", "image_url": {"url": "1.png"}})}, [1]),
        ({PARAMS: {"input": "<image>?"}, "images": ["0.png"]}, [0, "?"]),
        ({"prompt": [{"role": "tool", "tool_call_id": "a", "content": [{"type": "image", "path": "1.png"}]}]}, [1]),
    ],
)
def test_pictures_stand_at_their_placeholders(tmp_path, row, expected):
    first = read(tmp_path, row)
    assert shown(first) == expected
    assert read(tmp_path, first.data).data[PARAMS] == first.data[PARAMS]


def test_verls_parquet(tmp_path):
    row = {"prompt": [{"role": "user", "content": "<image>Find x."}], "reward_model": {"ground_truth": "3"}}
    files = [file_of(noise(1)), png_that_claims(9000, 9000)]
    rows = [row | {"images": [{"bytes": file, "path": None}]} for file in files]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    good, large = read_rows(str(tmp_path / "a.parquet"), DatasetOptions())
    assert shown(good) == [1, "Find x."]
    assert json.dumps(good.data).count(url_of(1)[-100:]) == 1
    assert "'images': the picture has 9000 x 9000 pixels" in large.error


def test_a_column_of_another_name(tmp_path):
    row = {"prompt": "What?", "figure": "1.png", "image": "0.png"}
    assert shown(read(tmp_path, row, image_column="figure")) == [1, "What?"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "<image><image>", "images": ["0.png"]}, "placeholder for more pictures, but the row has 1"),
        ({"prompt": "<image>", "images": ["0.png", "1.png"]}, "no placeholder for picture 2 of 'images'"),
        ({"prompt": "<image 2>", "image_1": "0.png"}, "placeholder for picture 2"),
        ({"prompt": "<image>", "images": ["gone.png"]}, "gone.png can't be read"),
        ({"prompt": "<image>", "images": ["rows.jsonl"]}, "not a PNG"),
        ({"prompt": asking({"type": "image"})}, "the row has 0"),
        ({"prompt": "<image>What?", "figure": "0.png"}, "set image_column if 'figure' holds it"),
        ({"prompt": "<image>What?", "images": []}, "'images' is empty"),
        ({"prompt": "<image>What?", "image": None}, "'image' is empty"),
        ({"prompt": "What?", "image": "0.heic"}, "0.heic can't be read"),
    ],
)
def test_a_row_is_never_scored_without_its_pictures(tmp_path, row, message):
    assert message in read(tmp_path, row).error


def test_a_row_from_a_request_names_no_file(tmp_path):
    noise(0).save(path := tmp_path / "a.png")
    with pytest.raises(ValueError, match="only a dataset on this machine"):
        normalise({"prompt": "<image>", "images": [str(path)]}, DatasetOptions(), 100)
