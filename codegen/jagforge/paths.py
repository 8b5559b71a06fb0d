"""Where the templates are, inside the installed package or in a checkout, and the cache."""

import os
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
_BUNDLED = _PACKAGE / "templates"

TEMPLATES = _BUNDLED if _BUNDLED.is_dir() else _PACKAGE.parents[1] / "templates"
CACHE_LOCK = "jagforge.lock"  # in the cache: builds share it, and pruning takes it alone


def cache_root() -> Path:
    if chosen := os.environ.get("JAGFORGE_CACHE"):
        return Path(chosen).resolve()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").resolve() / "jagforge"
