"""Provides a decimal calculator. Limits on precision and length bound its time and memory."""

import ast
import decimal
import operator
from collections.abc import Callable
from decimal import Decimal

import handrail

MAX_EXPRESSION_LENGTH = 500
PRECISION_DIGITS = 34

_ARITHMETIC = decimal.Context(prec=PRECISION_DIGITS, Emax=100, Emin=-100)


def _remainder(a: Decimal, b: Decimal) -> Decimal:
    """Returns a remainder with the divisor's sign, as Python's ints and spreadsheets do."""
    remainder = a % b
    return remainder + b if remainder and (remainder < 0) != (b < 0) else remainder


def _round(value: Decimal, places: Decimal = Decimal(0)) -> Decimal:
    return value.quantize(Decimal(1).scaleb(-places), decimal.ROUND_HALF_UP)


_OPERATORS: dict[type[ast.AST], Callable[..., Decimal]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: lambda a, b: (a - _remainder(a, b)) / b,
    ast.Mod: _remainder,
    ast.Pow: operator.pow,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}
_FUNCTIONS: dict[str, Callable[..., Decimal]] = {
    "abs": abs,
    "min": min,
    "max": max,
    "round": _round,
    "sqrt": Decimal.sqrt,
}


@handrail.tool(level="read")
async def calculate(expression: str) -> str:
    """Work out an arithmetic expression in decimal.

    Args:
        expression: Numbers with + - * / // % ** ( ) and abs, min, max, round(x, places), sqrt.
    """
    if len(expression) > MAX_EXPRESSION_LENGTH:
        raise handrail.ToolError(f"an expression may have {MAX_EXPRESSION_LENGTH} characters")
    source = " ".join(expression.replace("^", "**").split())
    try:
        with decimal.localcontext(_ARITHMETIC):
            # Unary plus rounds a Decimal to the context's precision.
            value = +_evaluate(ast.parse(source, mode="eval").body, source)
            if not value.is_finite():
                raise ZeroDivisionError
            return f"{value.normalize():f}"
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise handrail.ToolError("that is not an expression such as (2 + 3) * 1.5") from None
    except ZeroDivisionError:
        raise handrail.ToolError("it divides by zero") from None
    except decimal.Overflow:
        raise handrail.ToolError("the result is too large") from None
    except ArithmeticError:
        raise handrail.ToolError("the result is undefined") from None


def _evaluate(node: ast.expr, source: str) -> Decimal:
    """Returns the value of an expression node. Raises ValueError if the syntax is not allowed."""
    match node:
        case ast.Constant(value) if type(value) in (int, float):
            # The number is read from the source text, because the parsed float is already inexact.
            return +Decimal(ast.get_source_segment(source, node) or "")
        case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_evaluate(operand, source))
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_evaluate(left, source), _evaluate(right, source))
        case ast.Call(ast.Name(name), arguments, []) if name in _FUNCTIONS:
            return _FUNCTIONS[name](*(_evaluate(argument, source) for argument in arguments))
    raise ValueError
