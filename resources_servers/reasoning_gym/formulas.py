"""Reads a formula into sympy without running it, as sympy's own `parse_expr` would."""

import ast
import operator
from typing import Any

import sympy

_ARITHMETIC: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}
_OPERATIONS: dict[type, Any] = {**_ARITHMETIC, ast.Pow: operator.pow, ast.USub: operator.neg, ast.UAdd: operator.pos}
_CONSTANTS = {"E": sympy.E, "I": sympy.I, "pi": sympy.pi}
# `integrate` and `expand` are left out, because they would do the model's work.
_FUNCTIONS = {
    **{name: getattr(sympy, name) for name in ("exp", "log", "ln", "sqrt", "Abs", "Rational")},
    **{name: getattr(sympy, name) for name in ("sin", "cos", "tan", "cot", "sec", "csc", "sinh", "cosh", "tanh")},
    **{name: getattr(sympy, name) for name in ("asin", "acos", "atan", "asinh", "acosh", "atanh")},
    **{f"arc{name}": getattr(sympy, f"a{name}") for name in ("sin", "cos", "tan")},
    "abs": sympy.Abs,
}
_SPELLINGS = {"^": "**", "\\times": "*", "\\cdot": "*", "×": "*", "·": "*", "\\div": "/", "÷": "/"}


def read_formula(text: str) -> Any:
    """Return the expression. Anything but numbers, letters, arithmetic and elementary functions raises an error."""
    return _expression(_tree(text))


def read_arithmetic(text: str) -> tuple[Any, list[int]]:
    """Return the exact value of + - * / and brackets over whole numbers, and those numbers."""
    tree = _tree(text)
    numbers = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and type(node.value) is int:
            numbers.append(node.value)
        elif not isinstance(node, (ast.BinOp, ast.UnaryOp, ast.USub, ast.UAdd, *_ARITHMETIC)):
            raise ValueError("only whole numbers, brackets and + - * / are allowed")
        # sympy would take 1 / (1 / 0) for 0.
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div) and _expression(node.right) == 0:
            raise ValueError("it divides by zero")
    return _expression(tree), numbers


def _tree(text: str) -> ast.expr:
    for spelling, plain in _SPELLINGS.items():
        text = text.replace(spelling, plain)
    return ast.parse(" ".join(text.split()), mode="eval").body


def _expression(node: ast.expr) -> Any:
    match node:
        case ast.Constant(value=int() | float() as number) if not isinstance(number, bool):
            return sympy.Rational(str(number))
        case ast.Name(id=name) if name in _CONSTANTS:
            return _CONSTANTS[name]
        case ast.Name(id=name) if len(name) == 1:
            return sympy.Symbol(name)
        case ast.UnaryOp(op=sign, operand=operand) if type(sign) in _OPERATIONS:
            return _OPERATIONS[type(sign)](_expression(operand))
        case ast.BinOp(left=left, op=operation, right=right) if type(operation) in _OPERATIONS:
            return _OPERATIONS[type(operation)](_expression(left), _expression(right))
        case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]) if name in _FUNCTIONS:
            return _FUNCTIONS[name](*map(_expression, arguments))
    raise ValueError(f"{ast.unparse(node)[:40]!r} is not allowed in a formula")
