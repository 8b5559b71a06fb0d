"""What `build.py` does in a checkout. None of this is installed."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SOURCE = ROOT / "ops.yaml"
GENERATED = ROOT / "generated"
PACKAGE = GENERATED / "jagforge_ops"
TABLES = ROOT / "tables" / "jagforge_tables"
OPS_PAGE = ROOT / "docs" / "ops.md"
IMPORT_ROOTS = [str(ROOT), str(ROOT / "codegen"), str(GENERATED), str(TABLES.parent)]
