"""A task's tests, in the one form in which they are run. No I/O."""

import ast
import json
import re
from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BaseModel, Field, model_validator

from resources_servers.comp_coding.matching import same_literal, same_text, same_value
from resources_servers.grading.answers import from_json_text

_INTEGER = re.compile(r"-?[0-9]+")


class Case(NamedTuple):
    """A test passes if one of its inputs gives one of its outputs. Most have one of each."""

    mode: Literal["program", "call", "expression"]
    inputs: list[str]
    outputs: list[Any]
    same: Callable[[str, Any], bool]


class UnitTests(BaseModel):
    inputs: list[Any] = Field(min_length=1)
    outputs: list[Any]
    fn_name: Annotated[str, Field(pattern=r"^\w*$")] | None = None

    @model_validator(mode="after")
    def _in_one_form(self) -> Self:
        if len(self.inputs) != len(self.outputs):
            raise ValueError("inputs and outputs must be equally many")
        if not self.fn_name:
            self.inputs = list(map(_as_text, self.inputs))
            self.outputs = list(map(_as_text, self.outputs))
        elif all(isinstance(case, str) for case in self.inputs):  # JSON text, with an argument on each line.
            self.inputs = [[json.loads(line) for line in case.split("\n") if line.strip()] for case in self.inputs]
            self.outputs = list(map(from_json_text, self.outputs))
        elif not all(isinstance(case, list) for case in self.inputs):
            raise ValueError("each input of a function must be a list of its arguments")
        return self

    def cases(self) -> list[Case]:
        pairs = zip(self.inputs, self.outputs, strict=True)
        if not self.fn_name:
            return [Case("program", [given], [expected], same_text) for given, expected in pairs]
        # APPS puts each of a function's results in a list of one.
        wrapped = all(isinstance(output, list) and len(output) == 1 for output in self.outputs)
        return [
            Case("call", self._calls(arguments), [expected, *expected] if wrapped else [expected], same_value)
            for arguments, expected in pairs
        ]

    def _calls(self, arguments: list[Any]) -> list[str]:
        """JSON turns integer keys into text, which the harnesses of APPS and TACO undo. Either may have been meant."""
        keyed = [index for index, argument in enumerate(arguments) if _has_integer_keys(argument)]
        return [json.dumps([self.fn_name, arguments, indexes]) for indexes in ([[], keyed] if keyed else [[]])]


def case_of_assertion(assertion: str, setup: str) -> Case:
    """Where it compares with a literal, that stays out of the sandbox, so no `__eq__` of the program's decides."""
    try:
        statements = ast.parse(assertion.strip()).body
    except SyntaxError:
        statements = []
    if len(statements) != 1 or not isinstance(statements[0], ast.Assert):
        raise ValueError(f"each test must be one assert statement, unlike {assertion[:100]!r}")
    expression, expected = _expression_and_value(statements[0].test)
    return Case("expression", [json.dumps([setup, expression])], [expected], same_literal)


def _expression_and_value(test: ast.expr) -> tuple[str, Any]:
    match test:
        case ast.Compare(left=left, ops=[ast.Eq()], comparators=[right]):
            try:
                return ast.unparse(left), ast.literal_eval(right)
            except (ValueError, TypeError):
                pass
    return f"bool({ast.unparse(test)})", True


def _has_integer_keys(value: Any) -> bool:
    return isinstance(value, dict) and bool(value) and all(map(_INTEGER.fullmatch, value))


def _as_text(case: Any) -> str:
    return "\n".join(map(str, case)) + "\n" if isinstance(case, list) else str(case)
