"""Arithmetic. An expression is parsed and walked, never run, and no number may grow large."""

import ast
import math
import operator
from collections.abc import Callable
from typing import Any

from worker.errors import ToolError
from worker.plugins.decorators import tool

MAX_EXPRESSION_CHARS = 500
MAX_BITS = 3000

Number = int | float

_SPELLINGS = str.maketrans(
    {"^": "**", "\N{MULTIPLICATION SIGN}": "*", "\N{DIVISION SIGN}": "/", "\N{MINUS SIGN}": "-", "π": "pi"}
)
_CONSTANTS = {"pi": math.pi, "e": math.e, "tau": math.tau}


@tool(idempotent=True, timeout=5)
def calculator(expression: str) -> str:
    """Work out an arithmetic expression.

    Args:
        expression: Such as (2 + 3) * 4 ^ 2 or sqrt(2) / 3.
    """
    if len(expression) > MAX_EXPRESSION_CHARS:
        raise ToolError(f"The expression is longer than {MAX_EXPRESSION_CHARS} characters.")
    try:
        text = " ".join(expression.translate(_SPELLINGS).split()).rstrip("= ")
        value = _evaluate(ast.parse(text, mode="eval").body)
    except ZeroDivisionError:
        raise ToolError("Division by zero.") from None
    except OverflowError:
        raise ToolError("The number is too large.") from None
    except (SyntaxError, RecursionError, MemoryError):
        raise ToolError(_ADVICE) from None
    except (ValueError, TypeError):
        raise ToolError("That is not defined for these numbers.") from None
    # Fifteen digits are all that a float is sure of, and 0.1 + 0.2 should read 0.3.
    return str(value) if isinstance(value, int) else f"{value + 0.0:.15g}"


def _evaluate(node: ast.expr) -> Number:
    value: Number
    match node:
        case ast.Constant(int() | float() as number) if not isinstance(number, bool):
            value = number
        case ast.Name(name) if name in _CONSTANTS:
            value = _CONSTANTS[name]
        case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
            value = _OPERATORS[type(sign)](_evaluate(operand))
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            value = _OPERATORS[type(sign)](_evaluate(left), _evaluate(right))
        case ast.Call(ast.Name(name), arguments, []) if name in _FUNCTIONS:
            value = _FUNCTIONS[name](*map(_evaluate, arguments))
        case _:
            raise SyntaxError
    is_too_large = value.bit_length() > MAX_BITS if isinstance(value, int) else not math.isfinite(value)
    if is_too_large:
        raise OverflowError
    return value


def _power(base: Number, exponent: Number) -> Number:
    if not (isinstance(base, int) and isinstance(exponent, int) and exponent >= 0):
        return math.pow(base, exponent)
    if abs(base) > 1 and (abs(base).bit_length() - 1) * exponent > MAX_BITS:
        raise OverflowError
    return int(base**exponent)


def _factorial(number: int) -> int:
    if number > MAX_BITS:
        raise OverflowError
    return math.factorial(number)


def _round(number: Number, digits: int = 0) -> Number:
    if abs(digits) > MAX_BITS:  # Rounding an integer works out 10 to that power.
        raise OverflowError
    return round(number, digits)


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
}
_FROM_MATH = "sqrt cbrt exp log log2 log10 sin cos tan asin acos atan degrees radians floor ceil gcd"
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(math, name) for name in _FROM_MATH.split()},
    "ln": math.log,
    "abs": abs,
    "min": min,
    "max": max,
    "pow": _power,
    "round": _round,
    "factorial": _factorial,
}
_ADVICE = f"Use only numbers, + - * / // % ^, brackets, pi, e and the functions {', '.join(_FUNCTIONS)}."
