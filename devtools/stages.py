"""Runs commands under one deadline, and keeps a report that is current if the run is cut short."""

from __future__ import annotations

import os
import re
import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

from jagforge.tables import table

from . import ROOT

DEADLINE = "JAGFORGE_INTERNAL_DEADLINE"  # tells a stage when it is stopped, by `time.monotonic`

_PASSED_TEST = re.compile(r"\bPASSED\b")
# pytest's and the benchmark's words, and the first line of a finding of compute-sanitizer.
_FAILURE = re.compile(
    r"\b(FAILED|ERROR)\b(?! SUMMARY)|={9} (Invalid|Error|Uninit|Barrier|Host API)"
)
_PRINTED_FAILURES = 10
_PRINTED_TAIL = 12  # lines of a stage that fails


@dataclass(frozen=True)
class Stage:
    name: str
    command: tuple[str, ...]
    log: str | None = None  # with none, the output is printed, and goes into the report itself
    settings: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Round:
    """Stages that run side by side. They get `share` of the time that is left when they start,
    so that one that hangs leaves time for the later rounds."""

    stages: Sequence[Stage]
    share: float = 1


@dataclass
class _Result:
    stage: Stage
    outcome: str = "not run"
    seconds: float = 0
    lines: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    passed_tests: int = 0


class Report:
    def __init__(self, folder: Path, heading: str, stages: Sequence[Stage]) -> None:
        self.folder, self.path, self.heading = folder, folder / "report.md", heading
        self.results = {stage.name: _Result(stage) for stage in stages}
        folder.mkdir(parents=True, exist_ok=True)
        for log in filter(None, (stage.log for stage in stages)):
            (folder / log).write_text("")
        self.save()

    def add_output(self, stage: Stage, line: str) -> None:
        result = self.results[stage.name]
        result.lines.append(line)
        result.passed_tests += bool(_PASSED_TEST.search(line))
        if failed := _FAILURE.search(line):
            result.failures.append(line)
        if stage.log:
            with (self.folder / stage.log).open("a") as log:
                log.write(f"{line}\n")
        if not stage.log or (failed and len(result.failures) <= _PRINTED_FAILURES):
            print(f"{stage.name}: {line}" if stage.log else line, flush=True)
            self.save()

    def begin(self, stage: Stage, seconds: float) -> None:
        self.results[stage.name].outcome = "unfinished"
        print(f"{stage.name}: started, with {seconds:.0f} s", flush=True)
        self.save()

    def end(self, stage: Stage, status: int | None, seconds: float) -> None:
        """A stage that was stopped has no `status`."""
        result = self.results[stage.name]
        failed = status or (status is None and result.failures)
        result.outcome = "FAILED" if failed else "out of time" if status is None else "passed"
        result.seconds = seconds
        if status and stage.log:
            print(*result.lines[-_PRINTED_TAIL:], sep="\n")
        print(f"{stage.name}: {result.outcome} after {seconds:.0f} s", flush=True)
        self.save()

    def summary(self) -> str:
        rows = [
            (name, r.outcome, r.passed_tests or "", f"{r.seconds:.0f}", r.stage.log or "")
            for name, r in self.results.items()
        ]
        return table(("Stage", "Outcome", "Tests passed", "Seconds", "Log"), rows)

    def save(self) -> None:
        parts = [self.heading, self.summary()]
        for name, result in self.results.items():
            if result.lines and not result.stage.log:
                parts += [f"## {name}", "\n".join(result.lines).strip()]
            elif result.failures:
                shown = result.failures[:_PRINTED_FAILURES]
                parts += [f"## {name}", "\n".join(f"    {line}" for line in shown)]
        self.path.write_text("\n\n".join(parts) + "\n")

    def all_passed(self) -> bool:
        return all(result.outcome == "passed" for result in self.results.values())


class _Process:
    """A stage's command, in a process group of its own so that its workers end with it."""

    def __init__(self, stage: Stage, deadline: float, report: Report) -> None:
        self.stage, self.report, self.started = stage, report, time.monotonic()
        self.popen = subprocess.Popen(
            stage.command,
            cwd=ROOT,
            env=os.environ | {"PYTHONUNBUFFERED": "1", DEADLINE: str(deadline)} | stage.settings,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        assert self.popen.stdout
        self.output, self.partial_line = self.popen.stdout, b""
        os.set_blocking(self.output.fileno(), False)

    def read(self) -> None:
        *lines, self.partial_line = (self.partial_line + (self.output.read() or b"")).split(b"\n")
        for line in lines:
            self.report.add_output(self.stage, line.decode(errors="replace"))

    def stop(self) -> None:
        if self.output.closed:
            return
        status = self.popen.poll()
        with suppress(ProcessLookupError):
            os.killpg(self.popen.pid, signal.SIGKILL)
        self.read()
        if self.partial_line:  # it names the test that was running
            self.report.add_output(self.stage, self.partial_line.decode(errors="replace"))
        self.output.close()
        self.report.end(self.stage, status, time.monotonic() - self.started)
        with suppress(subprocess.TimeoutExpired):  # a process can be stuck in the GPU's driver
            self.popen.wait(1)


def _run_side_by_side(stages: Sequence[Stage], seconds: float, report: Report) -> None:
    limit, running = time.monotonic() + seconds, []
    with ExitStack() as cleanup:
        for stage in stages:
            report.begin(stage, seconds)
            try:
                running.append(_Process(stage, limit, report))
                cleanup.callback(running[-1].stop)
            except OSError as error:
                report.add_output(stage, f"FAILED to start: {error}")
                report.end(stage, 1, 0)
        while running and time.monotonic() < limit:
            time.sleep(0.02)
            for process in running.copy():
                process.read()
                if process.popen.poll() is not None:
                    process.stop()
                    running.remove(process)


def run_rounds(rounds: Sequence[Round], deadline: float, report: Report) -> None:
    """`deadline` is a reading of `time.monotonic`. The last round gets all the remaining time."""
    for current in rounds:
        if (left := deadline - time.monotonic()) > 0:
            share = 1 if current is rounds[-1] else current.share
            _run_side_by_side(current.stages, share * left, report)
