"""Mistakes in a YAML file: where they are, and how they are shown."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

_SHOWN = 200  # characters of a line


@dataclass(frozen=True)
class Location:
    """A run of characters on one line. Lines and columns count from 1."""

    file: str
    line: int
    column: int
    width: int = 1
    source: str = field(default="", compare=False)

    def narrowed(self, offset: int, width: int) -> Location:
        return replace(self, column=self.column + offset, width=width)


class Mistake(Exception):
    """One thing that is wrong with a file."""

    def __init__(self, location: Location, text: str, hint: str = "") -> None:
        super().__init__(text)
        self.location = location
        self.text = text
        self.hint = hint

    def __str__(self) -> str:
        at = self.location
        heading = f"{at.file}:{at.line}:{at.column}: {self.text}"
        if not at.source.strip():
            return f"{heading}; {self.hint}" if self.hint else heading
        skipped = max(at.column - _SHOWN // 2, 0) if at.column > _SHOWN else 0
        source, column = at.source[skipped : skipped + _SHOWN], at.column - skipped
        marks = "^" * max(1, min(at.width, len(source) - column + 1))
        pointer = f"{'':>5} | {'':>{column - 1}}{marks} {self.hint}".rstrip()
        return f"{heading}\n{at.line:>5} | {source}\n{pointer}"


class AlreadyReported(Exception):
    """Checking stopped at something whose own mistake is in the report."""


class UserError(Exception):
    """An error whose message says all that is needed: commands print it with no traceback."""


class SpecError(UserError, ValueError):
    """Every mistake found in a file, in the order of their positions."""

    def __init__(self, mistakes: Iterable[Mistake]) -> None:
        self.mistakes = sorted(
            mistakes, key=lambda m: (m.location.file, m.location.line, m.location.column)
        )
        super().__init__("\n".join(map(str, self.mistakes)))


class Report:
    """Collects mistakes, so that one run shows them all."""

    def __init__(self) -> None:
        self._mistakes: dict[tuple[Location, str], Mistake] = {}
        self._context = ""
        self.failures = 0
        self.texts: dict[Path, str] = {}  # of each file that was read
        self.warnings: dict[tuple[Location, str], Mistake] = {}
        self._used: set[Location] = set()

    def warn(self, location: Location, text: str, hint: str = "") -> None:
        """For what is likely a mistake, in a file that still works."""
        self.warnings.setdefault((location, text), Mistake(location, f"warning: {text}", hint))

    def note_use(self, location: Location, name: str, is_used: bool) -> None:
        """Warns of a name that is never used, and so never checked, until some use turns up."""
        text = f"'{name}' is never used"
        if is_used:
            self._used.add(location)
            self.warnings.pop((location, text), None)
        elif location not in self._used:
            self.warn(location, text)

    def add(self, mistake: Mistake) -> None:
        self.failures += 1
        # A `let` is checked at every use and an entry again in each op that extends it.
        key = (mistake.location, mistake.text)
        text = f"{mistake.text} in {self._context}" if self._context else mistake.text
        self._mistakes.setdefault(key, Mistake(mistake.location, text, mistake.hint))

    @contextmanager
    def attempt(
        self, context: str = "", on_failure: Callable[[], object] = lambda: None
    ) -> Iterator[None]:
        """Record a mistake raised in the block, and carry on after the block."""
        outer, failures = self._context, self.failures
        self._context = context or outer
        try:
            yield
        except Mistake as mistake:
            self.add(mistake)
        except AlreadyReported:
            self.failures += 1
        finally:
            self._context = outer
        if self.failures > failures:
            on_failure()

    def raise_mistakes(self) -> None:
        if self._mistakes:
            raise SpecError(self._mistakes.values())


def suggestion(word: str, choices: Iterable[str], *, listed: bool = False) -> str:
    """The hint for an unknown word: the nearest choice or, if `listed`, all of them."""
    choices = list(choices)
    if nearest := difflib.get_close_matches(word, choices, n=1):
        return f"did you mean '{nearest[0]}'?"
    return f"expected one of: {', '.join(choices)}" if listed and choices else ""
