"""Counts what a file's ops would cost a GPU. This is `jagforge bench --device cuda-emulated`."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import torch

from ..emulator import Cost, costs
from ..extension import load_spec
from ..ir.graph import Op, Spec
from ..tables import table
from .calls import tensors_in
from .compare import Kernels
from .large_calls import large_call, require_sizes
from .speed import trained
from .tensor_cores import narrowed

SHRINK, SHRINK_OF_PRODUCTS = 10, 100  # the emulator runs one thread at a time
HEADINGS = (
    *("Launch", "Stream operations", "Blocks", "Parameter bytes", "Loads for each element"),
    *("Lanes in a load", "Its sectors", "Lanes in a store", "Its sectors"),
    *("Busiest thread's loads", "Times the mean"),
    *("mma", "Conflicts of ldmatrix", "Of cp.async", "Of other accesses"),
)


def cost_table(found: Sequence[Cost], elements: int) -> str:
    def cells(cost: Cost) -> list[object]:
        counts = [
            *(cost.blocks, cost.parameter_bytes, f"{cost.loads.lanes / elements:.2f}"),
            *(
                f"{n:.1f}"
                for t in (cost.loads, cost.stores)
                for n in (t.active_lanes, t.sectors_each)
            ),
            *(cost.busiest, f"{cost.imbalance:.1f}"),
            *(cost.multiplies, cost.matrix_conflicts, cost.copy_conflicts, cost.shared_conflicts),
        ]
        return [cost.name, cost.operations, *(counts if cost.blocks else [""] * len(counts))]

    loads = f"{sum(cost.loads.lanes for cost in found) / elements:.2f}"
    total = ["in all", sum(cost.operations for cost in found), "", "", loads]
    total += [""] * (len(HEADINGS) - len(total))
    return table(HEADINGS, [*map(cells, found), total])


def cost_tables(spec: Spec, ops: Sequence[Op], chosen: Mapping[str, int]) -> Iterator[str]:
    require_sizes(ops, chosen)
    os.environ["JAGFORGE_BACKEND"] = "cuda-emulated"
    kernels = Kernels(load_spec(spec))
    for op in ops:
        if not op.has_cuda:
            yield f"{op.name}: skipped, as one of its patterns has no cuda.cuh\n"
            continue
        if kernels.has_tensor_cores(op):
            arguments, sizes = large_call(kernels, op, chosen, SHRINK_OF_PRODUCTS)
            arguments = narrowed(op, arguments, torch.bfloat16)
        else:
            arguments, sizes = large_call(kernels, op, chosen, SHRINK)
        overload, shown = kernels.overload(op), " ".join(f"{k}={v}" for k, v in sizes.items())
        elements = max(
            tensor.numel() for tensor in tensors_in([arguments, kernels.run(op, arguments)])
        )
        calls = {op.name: partial(overload, **arguments)}
        steps = trained(op, {"ours": overload}, arguments)
        for title, call in (
            calls | {f"{op.name}, with backward": s for s in steps.values()}
        ).items():
            heading = f"{title}: {shown}; its largest tensor has {elements:,} elements"
            yield f"{heading}\n\n{cost_table(costs(call), elements)}\n"
