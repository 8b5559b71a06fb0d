"""FBGEMM's two ops that regroup the columns of keyed tensors by name. They take strings, which no
kernel does, so they only work out the arguments of `permute_multi_embedding`."""

from __future__ import annotations

from functools import partial
from itertools import accumulate, pairwise
from typing import Any

from torch import Tensor


def regroup_arguments(
    ops: Any, embs: Tensor, keys: list[list[str]], lengths: list[list[int]], groups: list[list[str]]
) -> tuple[Tensor, Tensor, Tensor, list[int]]:
    if [*map(len, keys)] != [*map(len, lengths)]:
        raise RuntimeError("kt_regroup_arguments: keys and lengths must have the same shape")
    columns: dict[str, tuple[int, int, int]] = {}  # of each key: its tensor, start and width
    for tensor, (names, widths) in enumerate(zip(keys, lengths, strict=True)):
        for name, start, width in zip(names, accumulate(widths, initial=0), widths, strict=False):
            columns.setdefault(name, (tensor, start, width))

    blocks: list[list[int]] = []
    uses: dict[str, list[int]] = {}
    out_lengths = [0] * len(groups)
    for output, names in enumerate(groups):
        for name in names:
            if name not in columns:
                raise RuntimeError(f"kt_regroup_arguments: no tensor has the key '{name}'")
            tensor, start, width = columns[name]
            uses.setdefault(name, []).append(len(blocks))
            blocks.append([tensor, output, start, out_lengths[output], width, 0])
            out_lengths[output] += width

    # FBGEMM's own backward walks the blocks of a repeated key by their last entries. Each names
    # the next block, or the end, and all but the first are negated.
    for chain in (chain for chain in uses.values() if chain[1:]):
        for block, following in pairwise([*chain, len(blocks)]):
            blocks[block][5] = following if block == chain[0] else -following

    placed = partial(ops._int32_tensor, embs)
    permutes = placed([entry for block in blocks for entry in block]).view(len(blocks), 6)
    return permutes, placed([*map(sum, lengths)]), placed(out_lengths), out_lengths


def regroup(
    ops: Any,
    pooled_embs: list[Tensor],
    keys: list[list[str]],
    lengths: list[list[int]],
    groups: list[list[str]],
) -> Any:
    if not pooled_embs:
        raise RuntimeError("regroup_keyed_tensor: pooled_embs is empty")
    arguments = regroup_arguments(ops, pooled_embs[0], keys, lengths, groups)
    return ops.permute_multi_embedding(pooled_embs, *arguments)
