"""Rewrites what math-verify would misread or take too long over. Only the worker imports this."""

import re
from typing import Any

import sympy

_GREEK = (
    "(?:var)?(?i:alpha|beta|gamma|delta|epsilon|zeta|eta|theta|iota|kappa|lambda|mu|nu|xi|pi|rho|sigma|tau|upsilon"
    "|phi|chi|psi|omega|ell)"
)
_SUBSCRIPT = r"\{(?:[^{}]|\{[^{}]*\})*\}|\\[a-zA-Z]+|\w"
_NAME = re.compile(
    rf"(?P<letter>\\{_GREEK}|[a-zA-Z]) ?_ ?(?P<subscript>{_SUBSCRIPT})"
    r"|(?P<gamma>\\[gG]amma)(?![a-zA-Z]| ?\()"
    # Any other command is passed over whole, so that the g of \log_2 is no letter.
    r"|\\[a-zA-Z]+"
)
# Below this range sympy is quick enough, and above it the digits alone would use up the time.
_LARGE_EXPONENTS = range(16, 100_000)


def with_plain_names(latex: str) -> str:
    r"""Give each name with a subscript a spelling that the parser takes for one variable.

    It fails on `E_1` and `L_\odot`, and takes `I_0` for the imaginary unit and `\gamma` for Euler's constant.
    """

    def rename(match: re.Match[str]) -> str:
        if not (match["letter"] or match["gamma"]):
            return match[0]
        name = match["gamma"] or f"{match['letter']}_{match['subscript']}"
        spelling = re.sub(r"\\var|\\rm\b|[\\{} ]", "", name)
        return f" q_{{{int.from_bytes(spelling.encode())}}}"

    return _NAME.sub(rename, latex)


def with_powers_multiplied_out(expression: Any) -> Any:
    """Work out large powers of sums of roots exactly. sympy would write down every term of the binomial theorem."""
    return expression.replace(_is_large_power_of_roots, _multiplied_out)


def _is_large_power_of_roots(node: Any) -> bool:
    if not isinstance(node, sympy.Pow) or not node.exp.is_Integer or abs(int(node.exp)) not in _LARGE_EXPONENTS:
        return False
    return bool(node.base.is_number and node.base.has(sympy.Add) and node.base.is_algebraic)


def _multiplied_out(power: Any) -> Any:
    base = power.base.doit()
    base = sympy.expand(base if power.exp > 0 else sympy.radsimp(1 / base))
    result = sympy.Integer(1)
    for bit in f"{abs(int(power.exp)):b}":
        result = sympy.expand(result * result)
        if bit == "1":
            result = sympy.expand(result * base)
    return result
