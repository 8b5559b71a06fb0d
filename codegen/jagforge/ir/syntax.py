"""What all printers share: a primitive's format, with parentheses only where they are needed."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

from .expr import Expr, Form, Syntax

ATOM = 9


@dataclass(frozen=True)
class Printed:
    text: str
    precedence: int

    def __format__(self, least: str) -> str:
        return self.text if self.precedence >= int(least or 0) else f"({self.text})"


def atom(text: str) -> Printed:
    return Printed(text, ATOM)


class Printer(ABC):
    @abstractmethod
    def printed(self, expr: Expr) -> Printed: ...

    def __call__(self, expr: Expr) -> str:
        return self.printed(expr).text

    def operand(self, expr: Expr, precedence: int = ATOM) -> str:
        return format(self.printed(expr), str(precedence))

    def formatted(self, form: Form, expr: Expr, **fields: str) -> Printed:
        syntax = form if isinstance(form, Syntax) else form(expr)
        if syntax.precedence < 0:
            return self.printed(expr.args[0])
        operands = map(self.printed, expr.operands)
        return Printed(syntax.text.format(*operands, value=expr.value, **fields), syntax.precedence)
