"""`jagforge test`, up to the start of the process that runs the trials.

That process needs settings that count only before torch is imported. This one does without torch.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

from ..diagnostics import UserError
from .settings import ENVIRONMENT, Effort, collect_garbage_rarely


def run_on_backends(
    source: Path, names: list[str], backends: list[str] | None, effort: Effort, sanitize: bool
) -> int:
    if sanitize:
        failed = _sanitized(source, names, backends, effort)
    else:
        failed = _in_a_process(source, names, backends, effort, {})
    print(f"FAILED on {', '.join(failed)}" if failed else "all passed")
    return 1 if failed else 0


def _sanitized(
    source: Path, names: list[str], backends: list[str] | None, effort: Effort
) -> list[str]:
    """A GPU cannot be used beside the sanitizers, so it is tested without them."""
    import torch

    from ..compile import sanitizers

    failed = []
    if on_host := [name for name in backends or ("cpu", "cuda-emulated") if name != "cuda"]:
        failed += _in_a_process(source, names, on_host, effort, sanitizers.environment())
    if "cuda" in backends if backends else torch.cuda.is_available():
        failed += _in_a_process(source, names, ["cuda"], effort, {})
    return failed


def _in_a_process(
    source: Path,
    names: list[str],
    backends: list[str] | None,
    effort: Effort,
    settings: Mapping[str, str],
) -> list[str]:
    with tempfile.TemporaryDirectory(prefix="jagforge-") as folder:
        answer = Path(folder, "answer.json")
        request = json.dumps([str(answer), str(source), names, backends, asdict(effort)])
        command = [sys.executable, "-m", __name__, request]
        status = subprocess.call(command, env={**os.environ, **ENVIRONMENT, **settings})
        if not answer.exists():
            raise UserError(f"the tests ended early, with status {status}")
        match json.loads(answer.read_text()):
            case str(mistake):
                raise UserError(mistake)
            case failed:
                return list(failed)


def _answer(request: str) -> None:
    """Writes the names of the back ends that fail, or the user's mistake."""
    collect_garbage_rarely()
    from .suite import failing_backends

    answer, source, names, backends, effort = json.loads(request)
    try:
        found: object = failing_backends(Path(source), names, backends, Effort(**effort))
    except UserError as mistake:
        found = str(mistake)
    Path(answer).write_text(json.dumps(found))
    os._exit(0)  # without the slow teardown of torch


if __name__ == "__main__":
    _answer(sys.argv[1])
