"""The error for what FBGEMM has and we lack, and placeholders for what TorchRec must import."""

from __future__ import annotations

from typing import Any


def unsupported(what: str, advice: str = "that needs FBGEMM's own tables") -> NotImplementedError:
    return NotImplementedError(f"jagforge's tables do not support {what}: {advice}")


def placeholders(feature: str, *names: str) -> dict[str, type]:
    """Classes that can be imported, subclassed and given to `isinstance`, but not called."""

    def refuse(cls: type, *_args: Any, **_kwargs: Any) -> None:
        raise unsupported(f"{feature} ({cls.__name__})")

    return {name: type(name, (), {"__new__": refuse}) for name in names}
