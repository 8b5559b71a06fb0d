"""What the C++ and Python printers share: parentheses only where precedence needs them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

from ..expr import Expr

COMPARISON, ATOM = 5, 9


@dataclass(frozen=True)
class Printed:
    text: str
    precedence: int


def atom(text: str) -> Printed:
    return Printed(text, ATOM)


class Printer(ABC):
    @abstractmethod
    def printed(self, expr: Expr) -> Printed: ...

    def __call__(self, expr: Expr) -> str:
        return self.printed(expr).text

    def operand(self, expr: Expr, precedence: int = ATOM) -> str:
        printed = self.printed(expr)
        return printed.text if printed.precedence >= precedence else f"({printed.text})"

    def infix(self, symbol: str, precedence: int, a: Expr, b: Expr) -> Printed:
        left = self.operand(a, precedence + (precedence == COMPARISON))
        return Printed(f"{left} {symbol} {self.operand(b, precedence + 1)}", precedence)

    def call(self, function: str, *args: Expr) -> Printed:
        return atom(f"{function}({', '.join(map(self, args))})")
