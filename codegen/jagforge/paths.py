"""Where the templates and headers are: inside the installed package, or in a checkout."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
_BUNDLED = _PACKAGE / "templates"

TEMPLATES = _BUNDLED if _BUNDLED.is_dir() else _PACKAGE.parents[1] / "templates"
