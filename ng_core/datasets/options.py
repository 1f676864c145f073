"""The settings that say how to read a dataset."""

import io

from pydantic import Field, field_validator

from ng_core.config.schema import Section


class DatasetOptions(Section):
    """How a dataset's rows become tasks."""

    prompt_column: str | None = Field(
        default=None,
        description="Column with the prompt (default: prompt, question, problem, query, messages or conversations)",
    )
    answer_column: str | None = Field(
        default=None, description="Column with the answer (default: expected_answer, answer or ground_truth)"
    )
    prompt_template: str | None = Field(
        default=None, description="Builds the prompt from columns, such as 'Solve: {question}'"
    )
    dataset_split: str | None = Field(default=None, description="Split of a Hub dataset or a folder, such as test")
    dataset_subset: str | None = Field(default=None, description="Subset of a Hugging Face dataset, such as main")
    dataset_encoding: str = Field(
        default="utf-8", description="Encoding of a text dataset that has no byte-order mark, such as cp1252"
    )

    @field_validator("dataset_encoding")
    @classmethod
    def _known_encoding(cls, name: str) -> str:
        try:
            # codecs.lookup also accepts codecs that yield no text, such as base64.
            io.TextIOWrapper(io.BytesIO(), encoding=name)
        except LookupError:
            raise ValueError(f"unknown encoding '{name}'; usual ones are utf-8, cp1252 and utf-16-le") from None
        return name
