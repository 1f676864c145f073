"""Takes the place of `eval` in tau2's `calculate` tool, where a reply such as 9**9**9**9 would hang the server."""

import ast
import operator
from collections.abc import Callable
from typing import Any

_MAX_CHARACTERS = 10_000
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    # A float overflows at once, where an integer would grow without end.
    ast.Pow: lambda base, exponent: float(base) ** exponent,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}


def calculate(expression: str, *_namespaces: object) -> Any:
    """It raises what `eval` would for a mistake, which tau2 tells the model."""
    if len(expression) > _MAX_CHARACTERS:
        raise ValueError("The expression is too long")
    return _value(ast.parse(expression.lstrip(), "<string>", "eval").body)


def _value(node: ast.expr) -> Any:
    match node:
        case ast.Constant(value=int() | float() as number):
            return number
        case ast.UnaryOp(op=sign, operand=operand) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_value(operand))
        case ast.BinOp(left=left, op=operation, right=right) if type(operation) in _OPERATORS:
            return _OPERATORS[type(operation)](_value(left), _value(right))
    raise ValueError("Invalid expression")
