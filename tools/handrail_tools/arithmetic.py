"""Decimal arithmetic. Fixed precision and a short expression bound its time and memory."""

import ast
import decimal
import operator
from collections.abc import Callable
from decimal import Decimal

import handrail

LONGEST = 500
DIGITS = 34

_ARITHMETIC = decimal.Context(prec=DIGITS, Emax=100, Emin=-100)


def _remainder(a: Decimal, b: Decimal) -> Decimal:
    """With the divisor's sign, as in Python and in spreadsheets."""
    rest = a % b
    return rest + b if rest and (rest < 0) != (b < 0) else rest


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
    if len(expression) > LONGEST:
        raise handrail.ToolError(f"an expression may have {LONGEST} characters")
    source = " ".join(expression.replace("^", "**").split())
    try:
        with decimal.localcontext(_ARITHMETIC):
            value = +_value(ast.parse(source, mode="eval").body, source)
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


def _value(node: ast.expr, source: str) -> Decimal:
    match node:
        case ast.Constant(value) if type(value) in (int, float):
            # From its spelling, because the float that was parsed is already inexact.
            return +Decimal(ast.get_source_segment(source, node) or "")
        case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_value(operand, source))
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_value(left, source), _value(right, source))
        case ast.Call(ast.Name(name), arguments, []) if name in _FUNCTIONS:
            return _FUNCTIONS[name](*(_value(argument, source) for argument in arguments))
    raise ValueError
