"""A tool for `atoll rl --tools`. The model reads its name, its docstring and the types of its arguments."""

import ast
import operator

_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
}


def calculate(expression: str) -> str:
    """Work out arithmetic with + - * / ** and brackets."""
    return f"{_value(ast.parse(expression.strip(), mode='eval').body):.15g}"


def _value(node: ast.expr) -> float:
    """A model wrote the expression, so `eval` never sees it. Floats overflow where ints would hang."""
    match node:
        case ast.Constant(value=int() | float() as number):
            return float(number)
        case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_value(operand))
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_value(left), _value(right))
    raise ValueError("only numbers and + - * / ** are allowed")
