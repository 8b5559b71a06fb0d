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
from jagforge.timing import warm_allocator

from . import (
    budgets,
    cpu,
    embeddings,
    input_path,
    move_workloads,
    product_workloads,
    products,
    row_workloads,
    rows,
    state_workloads,
    suites,
    updates,
)
from .gpu import measures, tables
from .gpu.goal import Goal
from .product_workloads import ProductWorkload
from .row_workloads import RowWorkload
from .workloads import Workload

TABLES = {
    "main": "the workloads that have targets",
    "rows": "the ops that compute on rows, forward and train",
    "shapes": "some of those at other widths, in bfloat16, and on one giant bag",
    "products": "attention and matmuls by bag, forward and train, with memory",
    "product-shapes": "some of those at other widths and skews, in bfloat16, with grouped heads",
    "plain-products": "six other products, each written the plain way",
    "state": "dropout and recurrences, forward and train",
    "state-shapes": "those at other widths and skews, in bfloat16, and at ten times the size",
    "updates": "updates in place, with hot rows and a table of 100 million",
    "tables": "embedding tables: the forward, and a step of some optimizers",
    "table-shapes": "those with mixed widths, in float16, and at ten times the size",
    "moves": "the ops that sort, join, regroup and select, forward and train",
    "memory": "the peak memory of a train step of the ops that compute on rows",
    "budgets": "generating, compiling and importing",
    "others": "the other ops of TorchRec's input path",
    "torchrec": "TorchRec's own calls, with and without take_over()",
    "sweep": "other dtypes, widths, skews and numbers of ranks",
    "tiny": "calls on a handful of elements",
    "growth": "the main workloads at ten times the size",
    "scratch": "memory beyond the results",
    "gpu": "the GPU's workloads; on the emulator, a rehearsal at small sizes",
    "gpu-peers": "those beside SDPA, FlexAttention and compiled PyTorch",
    "gpu-kernels": "the time of each of their kernels",
}
RESERVE = 3 << 30
OF_MEMORY = ("scratch", "memory")

Named = TypeVar(
    "Named", Workload, RowWorkload, ProductWorkload, Goal, updates.Update, embeddings.Tables
)


def _table(name: str, options: argparse.Namespace) -> str:
    def only(named: Iterable[Named]) -> list[Named]:
        return [one for one in named if any(part in one.name for part in options.only)]

    seconds = options.seconds
    both = [options.threads] if options.threads else [1, 2]
    match name:
        case "rows":
            return rows.speed_table(only(row_workloads.ROWS), both, seconds / 8)
        case "shapes":
            return rows.speed_table(only(row_workloads.SHAPES), both, seconds / 20)
        case "products":
            return products.product_table(only(product_workloads.PRODUCTS), both, seconds / 4)
        case "product-shapes":
            return products.product_table(only(product_workloads.SHAPES), both, seconds / 4)
        case "plain-products":
            return products.product_table(only(product_workloads.PLAIN), both, seconds / 4)
        case "state" | "state-shapes":
            listed = state_workloads.STATE if name == "state" else state_workloads.STATE_SHAPES
            return products.product_table(only(listed), both, seconds / 4, memory=False)
        case "updates":
            return updates.update_table(only(updates.UPDATES), both, seconds / 4)
        case "tables" | "table-shapes":
            sets = embeddings.TABLES if name == "tables" else embeddings.SHAPES
            return embeddings.embedding_table(only(sets), both, seconds / 2)
        case "moves":
            return rows.speed_table(only(move_workloads.MOVES), both, seconds / 12)
        case "memory":
            return rows.memory_table(only(row_workloads.ROWS))
        case "main" | "sweep":
            chosen = only(suites.main_rows() if name == "main" else suites.SWEEP)
            measured = list(cpu.measure(chosen, seconds))
            if options.chart and name == "main":
                from .chart import draw

                draw(measured, cpu.machine(), options.chart)
            return cpu.speed_table(measured, targets=name == "main")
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
    return tables.run(name, only(measures.GOALS.values()), seconds)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python build.py bench",
        description="Results are compared before they are timed. Let nothing else run meanwhile.",
        epilog="\n".join(f"  {name:14} {summary}" for name, summary in TABLES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("tables", nargs="*", metavar="table", help="default: main budgets")
    parser.add_argument("--only", nargs="+", default=[""], metavar="TEXT", help="in a row's name")
    parser.add_argument(
        "--threads",
        type=int,
        help="default: 1 and 2 for a table that has a column for them, and else 2",
    )
    parser.add_argument("--cold", action="store_true", help="leave glibc's allocator as it is")
    parser.add_argument(
        "--seconds", type=float, default=2, help="for each row of main (default: 2)"
    )
    parser.add_argument(
        "--chart", type=Path, default=Path("benchmark.svg"), help="of the main table"
    )
    options = parser.parse_args()
    if unknown := set(options.tables) - set(TABLES):
        parser.error(f"there is no table '{unknown.pop()}'; choose from {', '.join(TABLES)}")
    # Memory is measured before the allocator is warm, and retunes one that is to stay cold.
    names = options.tables or ["main", "budgets"]
    for name in sorted(names, key=lambda name: (name in OF_MEMORY) == options.cold):
        torch.set_num_threads(options.threads or 2)
        if not options.cold and name not in OF_MEMORY:
            warm_allocator(0 if name.startswith(("gpu", "table")) else RESERVE)
        machine = f" ({cpu.machine()})" if backend() == "native" else ""
        print(f"\n{name}: {TABLES[name]}{machine}", flush=True)
        try:
            print(f"\n{_table(name, options)}", flush=True)
        except UserError as error:
            sys.exit(str(error))


if __name__ == "__main__":
    main()
