from typing import Annotated

import pytest
from pydantic import AliasPath, BaseModel, Field, model_validator

from resources_servers.hosting.sessions import _may_read_request


class Plain(BaseModel):
    answer: str


class Open(Plain, extra="allow"):
    pass


class Aliased(Plain):
    prompt: list = Field(validation_alias=AliasPath("responses_create_params", "input"))


class Hooked(Plain):
    @model_validator(mode="before")
    @classmethod
    def look(cls, row):
        return row


class Inherited(Hooked):
    pass


class Converted(Plain):
    @classmethod
    def model_validate(cls, row):
        return cls(answer=row["responses_create_params"]["input"])


class Constructed(Plain):
    def __init__(self, **row):
        super().__init__(answer=row["responses_create_params"]["input"])


class Early(Plain):
    request: "Annotated[Later | None, Field(alias='responses_create_params')]" = None


class Later(BaseModel):
    input: str


@pytest.mark.parametrize("task", [None, Open, Aliased, Hooked, Inherited, Converted, Constructed, Early])
def test_the_request_is_left_out_only_where_no_task_could_see_it(task):
    assert _may_read_request(task)
    assert not _may_read_request(Plain)
