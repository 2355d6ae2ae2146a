"""Writes PyTorch's symbolic numbers as the graph's expressions, and declares their symbols."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import sympy
import torch

from lowtide._errors import CaptureError

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

_FUNCTIONS = {
    sympy_name: name
    for name, sympy_names in {
        "add": "Add",
        "mul": "Mul",
        "floordiv": "FloorDiv CleanDiv",
        "mod": "Mod PythonMod",
        "div": "FloatTrueDiv IntTrueDiv",
        "pow": "Pow PowByNatural FloatPow",
        "max": "Max",
        "min": "Min",
        "abs": "Abs",
        "floor": "floor FloorToInt",
        "ceil": "ceiling CeilToInt",
        "trunc": "TruncToInt",
        "round": "RoundToInt",
        "float": "ToFloat",
        "sqrt": "OpaqueUnaryFn_sqrt",
        "eq": "Equality",
        "ne": "Unequality",
        "lt": "StrictLessThan",
        "le": "LessThan",
        "and": "And",
        "or": "Or",
        "not": "Not",
    }.items()
    for sympy_name in sympy_names.split()
}


def expression(number: Any) -> Any:
    """What a number is known to equal, as a SymPy expression."""
    return number.node.expr if isinstance(number, SYMBOLIC) else sympy.sympify(number)


class Symbols:
    """The symbols that a graph's text uses. Sizes are final only once tracing has ended."""

    def __init__(self) -> None:
        self._used: dict[str, Any] = {}
        self._bound: set[str] = set()
        self._texts: dict[Any, str] = {}
        self._inputs: list[tuple[Any, str]] = []
        self._limits: list[tuple[Any, Any]] = []
        self._guesses: list[tuple[Any, int]] = []

    def from_input(self, number: Any, label: str) -> None:
        self._inputs.append((number, label))

    def limit(self, size: Any, upper_bound: Any) -> None:
        self._limits.append((size, upper_bound))

    def guess(self, size: Any, likely: int) -> None:
        self._guesses.append((size, likely))

    def bind(self, number: Any) -> str:
        """The name of a scalar value: its symbol, or a spare one if that is taken or simplified."""
        expr = expression(number)
        if isinstance(number, torch.SymBool):  # A symbol that is compared with 1.
            expr = next(iter(expr.free_symbols), expr)
        if not expr.is_Symbol or expr.name in self._bound:
            expr = sympy.Symbol(f"unused{len(self._bound)}")
        name = self._text(expr)
        self._bound.add(name)
        return name

    def text(self, number: Any) -> str:
        if isinstance(number, SYMBOLIC):
            return self._text(number.node.expr)
        return repr(float(number)) if isinstance(number, float) else str(int(number))

    def lines(self) -> Iterator[tuple[str, str]]:
        """Each symbol's declaration and label, bounds after the symbols that they use."""
        labels: dict[Any, str] = {}
        hints: dict[Any, Any] = {expression(size): likely for size, likely in self._guesses}
        for number, label in self._inputs:
            if isinstance(number, SYMBOLIC):
                expr = number.node.expr
                labels[expr] = labels.get(expr) or label
                hints[expr] = number.node.hint
        limits: dict[Any, str] = {}
        for size, bound in self._limits:
            expr = expression(size)
            earlier = expression(bound).free_symbols <= labels.keys() | limits.keys()
            if expr.is_Symbol and expr not in labels and earlier:
                limits.setdefault(expr, self.text(bound))
        order = {symbol: place for place, symbol in enumerate([*labels, *limits])}
        for symbol in sorted(self._used.values(), key=lambda s: order.get(s, len(order))):
            line = f"{symbol.name} = {self.text(hints.get(symbol) or 1)}"
            line += "" if symbol in labels else " dynamic"
            line += f" max {limits[symbol]}" if symbol in limits else ""
            yield line, labels.get(symbol, "")

    def _text(self, expr: Any) -> str:
        if expr not in self._texts:
            self._texts[expr] = self._write(expr)
        return self._texts[expr]

    def _write(self, expr: Any) -> str:
        kind = type(expr).__name__
        if expr.is_Symbol:
            self._used[expr.name] = expr
            return str(expr.name)
        if expr.is_Integer or kind in ("BooleanTrue", "BooleanFalse"):
            return str(int(expr) if expr.is_Integer else int(bool(expr)))
        if expr.is_Number:
            return repr(float(expr))
        arguments = [self._text(argument) for argument in expr.args]
        if kind == "Identity":
            return arguments[0]
        if kind in ("GreaterThan", "StrictGreaterThan"):
            return self._text(expr.reversed)
        if kind not in _FUNCTIONS:
            raise CaptureError(f"a size or scalar is computed with {kind}, which is not supported")
        return f"{_FUNCTIONS[kind]}({', '.join(arguments)})"
