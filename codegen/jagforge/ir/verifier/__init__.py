"""Checks what every pass must preserve. A failure here is a fault of jagforge, not of a file."""

from __future__ import annotations

from ..graph import Op
from .bounds import unproven
from .form import malformed


class Invalid(AssertionError):
    """The graph breaks one of its rules."""


def verify(op: Op) -> None:
    for faults in (malformed, unproven):
        for fault in faults(op):
            raise Invalid(f"{op.name}: {fault}")
