"""Rows for an environment that speaks first."""

import pytest

from ng_core.datasets.options import OptionalPrompt
from ng_core.datasets.reader import read_rows
from ng_core.protocol.errors import UsageError


def read(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    return list(read_rows(str(tmp_path / name), OptionalPrompt()))


def test_a_row_may_have_a_prompt_or_only_parameters_or_neither(tmp_path):
    lines = '{"prompt": "Hi"}\n{"responses_create_params": {"temperature": 0}}\n{"prompt": "", "n": 1}\n'
    assert [row.data["responses_create_params"] for row in read(tmp_path, "t.jsonl", lines)] == [
        {"input": [{"role": "user", "content": "Hi"}]},
        {"temperature": 0, "input": []},
        {"input": []},
    ]


@pytest.mark.parametrize("text", ["12\n57\n", "# Exported: today,# By: me\nnumber,level\n12,easy\n"])
def test_a_line_that_is_no_header_is_not_taken_for_one(tmp_path, text):
    with pytest.raises(UsageError, match="line 1 is read as the header"):
        read(tmp_path, "t.csv", text)


def test_a_title_of_plain_words_is_named_as_a_cause(tmp_path):
    assert all("remove any title" in row.error for row in read(tmp_path, "t.csv", "My tasks\nn,level\n12,easy\n"))
