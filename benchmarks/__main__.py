"""The benchmark's command line."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

import torch

from jagforge.compile import backend
from jagforge.diagnostics import UserError

from . import budgets, cpu, gpu, input_path, suites
from .gpu_goals import Goal
from .workloads import Workload

TABLES = {
    "main": "the workloads that have targets",
    "budgets": "generating, compiling and importing",
    "others": "the other ops of TorchRec's input path",
    "torchrec": "TorchRec's own calls, with and without take_over()",
    "sweep": "other dtypes, widths, skews and numbers of ranks",
    "tiny": "calls on a handful of elements",
    "growth": "the main workloads at ten times the size",
    "scratch": "memory beyond the results",
    "gpu": "the GPU's workloads; on the emulator, a rehearsal at small sizes",
}

Named = TypeVar("Named", Workload, Goal)


def _table(name: str, options: argparse.Namespace) -> str:
    def only(rows: Iterable[Named]) -> list[Named]:
        return [row for row in rows if any(part in row.name for part in options.only)]

    seconds = options.seconds
    match name:
        case "main" | "sweep":
            chosen = only(suites.main_rows() if name == "main" else suites.SWEEP)
            rows = list(cpu.measure(chosen, seconds))
            if options.chart and name == "main":
                from .chart import draw

                draw(rows, cpu.machine(), options.chart)
            return cpu.speed_table(rows, targets=name == "main")
        case "others":
            return cpu.speed_table(list(cpu.measure(only(input_path.ROWS), seconds)), targets=True)
        case "torchrec":
            return input_path.torchrec_table(seconds)
        case "tiny":
            return cpu.tiny_table(only(suites.TINY), only(suites.TINY_TRAINING), seconds / 4)
        case "growth":
            return cpu.growth_table(only(suites.main_rows()), only(suites.main_rows(10)), seconds)
        case "scratch":
            return cpu.scratch_table(only(suites.main_rows()))
        case "budgets":
            return budgets.budget_table()
    return gpu.run([goal.name for goal in only(gpu.GOALS.values())], seconds)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python build.py bench",
        description="Results are compared before they are timed. Let nothing else run meanwhile.",
        epilog="\n".join(f"  {name:8} {summary}" for name, summary in TABLES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("tables", nargs="*", metavar="table", help="default: main budgets")
    parser.add_argument("--only", nargs="+", default=[""], metavar="TEXT", help="in a row's name")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=2, help="for each row (default: 2)")
    parser.add_argument(
        "--chart", type=Path, default=Path("benchmark.svg"), help="of the main table"
    )
    options = parser.parse_args()
    if unknown := set(options.tables) - set(TABLES):
        parser.error(f"there is no table '{unknown.pop()}'; choose from {', '.join(TABLES)}")
    torch.set_num_threads(options.threads)
    # The table of scratch memory retunes malloc, so it comes last.
    for name in sorted(options.tables or ["main", "budgets"], key="scratch".__eq__):
        machine = f" ({cpu.machine()})" if backend() == "native" else ""
        print(f"\n{name}: {TABLES[name]}{machine}", flush=True)
        try:
            print(f"\n{_table(name, options)}", flush=True)
        except UserError as error:
            sys.exit(str(error))


if __name__ == "__main__":
    main()
