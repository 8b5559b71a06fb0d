"""How long generating, compiling and importing take, each from a cache of its own."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from devtools import SOURCE
from jagforge.tables import table

_GENERATE = "from jagforge.generate import generate; generate(Path('ops.yaml'), Path('.'))"
_TIMED = """
import time
from pathlib import Path
{before}
started = time.perf_counter()
{timed}
print(time.perf_counter() - started)
"""


def budget_table() -> str:
    with tempfile.TemporaryDirectory() as work:
        settings = {**os.environ, "JAGFORGE_CACHE": f"{work}/cache", "CUDA_HOME": work}

        def seconds(timed: str, before: str = "import torch") -> float:
            command = [sys.executable, "-c", _TIMED.format(before=before, timed=timed)]
            done = subprocess.run(command, cwd=work, env=settings, capture_output=True, check=True)
            return float(done.stdout)

        source, text = Path(work, "ops.yaml"), SOURCE.read_text()
        source.write_text(text)
        shutil.copytree(SOURCE.with_suffix(""), Path(work, "ops"))
        rows = [("generate all ops", seconds(_GENERATE, ""), 1.0)]
        rows.append(("build for the CPU, cold", seconds("import jagforge_ops"), 120))
        edited = text.replace(
            "bucket_into: bucket_mapping}", "bucket_into: bucket_mapping, require: {i >= t - T: x}}"
        )
        assert edited != text
        source.write_text(edited)
        rows.append(
            ("edit one bucketize op, rebuild", seconds(f"{_GENERATE}; import jagforge_ops"), 10)
        )
        warm = sorted(seconds("import jagforge_ops") for _ in range(3))[1]
        rows.append(("import, warm, after torch", warm, 0.3))
    cells = (
        (what, f"{took:.2f}", f"{most:g}" + " missed" * (took > most)) for what, took, most in rows
    )
    return table(("Step", "Seconds", "Budget"), cells)
