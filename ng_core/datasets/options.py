"""The settings that say how to read a dataset."""

import io

from pydantic import Field, field_validator

from ng_core.config.schema import Section


class DatasetOptions(Section):
    """These settings say how a dataset's rows become tasks."""

    prompt_column: str | None = Field(
        default=None,
        description="The column with the prompt; `meta.text` reaches into an object. Unset, it is the first with a "
        "value of `prompt`, `question`, `problem`, `query`, `messages` and `conversations`.",
    )
    answer_column: str | None = Field(
        default=None,
        description="The column with the expected answer; `meta.gold` reaches into an object. Unset, it is the first "
        "with a value of `expected_answer`, `answer`, `ground_truth` and `reward_model.ground_truth`.",
    )
    image_column: str | None = Field(
        default=None,
        description="The column with the prompt's pictures. Unset, those are in `images`, `image`, `image_1` and the "
        "like.",
    )
    prompt_template: str | None = Field(
        default=None,
        description="Builds the prompt from columns, as in `Solve: {question}`. Unset, the prompt column is used as it "
        "is.",
    )
    dataset_split: str | None = Field(
        default=None,
        description="The split of a Hugging Face dataset or a folder, such as `test`. It is needed where there is a "
        "choice.",
    )
    dataset_subset: str | None = Field(
        default=None,
        description="The subset of a Hugging Face dataset or a folder, such as `main`. It is needed where there is a "
        "choice.",
    )
    dataset_encoding: str = Field(
        default="utf-8",
        description="The encoding of a text file that has no byte-order mark, such as `cp1252`. It is never guessed.",
    )

    def with_optional_prompt(self) -> "OptionalPrompt":
        return OptionalPrompt(**{name: getattr(self, name) for name in DatasetOptions.model_fields})

    @field_validator("dataset_encoding")
    @classmethod
    def _known_encoding(cls, name: str) -> str:
        try:
            # codecs.lookup also accepts codecs that yield no text, such as base64.
            io.TextIOWrapper(io.BytesIO(), encoding=name)
        except LookupError:
            raise ValueError(f"unknown encoding '{name}'; usual ones are utf-8, cp1252 and utf-16-le") from None
        return name


class OptionalPrompt(DatasetOptions):
    """These are for an agent or an environment that opens the conversation itself."""
