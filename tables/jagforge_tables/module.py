"""Many embedding tables as one module."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from . import batches, kernels
from .lookup import Dense, Fused, Lookup, Update
from .memory import prefer_huge_pages
from .optimizer import Optimizer, checked_rate
from .state import OptimizerState

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_POOLINGS = ("sum", "mean", None)


class EmbeddingTables(nn.Module):
    """Tables of the given `(rows, width)`, which are all looked up in one call.

    Args:
        features: The table of each feature. By default each table has one.
        pooling: "sum" or "mean" for a row for each bag, or None for a row for each id.
        optimizer: Updates the rows during backward. With none, `weight` is a parameter.
        frozen: Nothing is updated, and `weight` gets no gradient.
        output_dtype: By default that of the tables. Sums are made in float32.
        stochastic_rounding: For 16-bit tables. It draws from torch's generator, as dropout does.
        max_gradient: Each element of the incoming gradient is clamped to this magnitude.
        skip_bad_ids: Leave out an id that is outside its table, and count it, rather than raise.
    """

    weight: Tensor
    skipped_ids: Tensor

    def __init__(
        self,
        shapes: Sequence[tuple[int, int]],
        features: Sequence[int] | None = None,
        pooling: str | None = "sum",
        optimizer: Optimizer | None = None,
        *,
        frozen: bool = False,
        dtype: torch.dtype = torch.float32,
        output_dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        stochastic_rounding: bool = True,
        max_gradient: float | None = None,
        skip_bad_ids: bool = False,
    ) -> None:
        super().__init__()
        self.shapes = [(operator.index(rows), operator.index(width)) for rows, width in shapes]
        self.features = [*map(operator.index, range(len(shapes)) if features is None else features)]
        self.pooling, self.optimizer = pooling, optimizer
        self.output_dtype, self.stochastic_rounding = output_dtype, stochastic_rounding
        self.max_gradient, self.skip_bad_ids = max_gradient, skip_bad_ids
        self._check(dtype)
        self._rows, self._widths = ([shape[at] for shape in self.shapes] for at in (0, 1))
        *self.starts, size = accumulate(map(math.prod, self.shapes), initial=0)

        weight = torch.empty(size, dtype=dtype, device=device)
        if optimizer is None:
            self.weight = nn.Parameter(weight)
        else:
            self.register_buffer("weight", weight)
            # It has no elements. It has autograd run the backward, and `requires_grad_` stop that.
            self.anchor = nn.Parameter(torch.empty(0, device=device))
        self.optimizer_state = (
            OptimizerState(optimizer, self.shapes, weight.device) if optimizer else None
        )
        skipped = torch.empty(1, dtype=torch.int64, device=device)
        self.register_buffer("skipped_ids", skipped, persistent=False)
        self._stepper, self._version_read = optimizer or Optimizer("sgd"), 0
        self.frozen = frozen
        self._prefer_huge_pages()
        self.reset_parameters()

    def _check(self, dtype: torch.dtype) -> None:
        if not self.shapes or any(rows < 0 or width < 1 for rows, width in self.shapes):
            raise ValueError(
                f"shapes is {self.shapes}, but needs a table, no negative rows and no width below 1"
            )
        if not self.features or not all(0 <= t < len(self.shapes) for t in self.features):
            count = len(self.shapes)
            raise ValueError(f"features is {self.features}, but must name some of {count} tables")
        if self.pooling not in _POOLINGS:
            raise ValueError(f"pooling is {self.pooling!r}, but must be 'sum', 'mean' or None")
        if self.pooling is None and len({width for _, width in self.shapes}) > 1:
            raise ValueError("with no pooling, all tables must have one width")
        if dtype not in _DTYPES or self.output_dtype not in (*_DTYPES, None):
            raise ValueError("tables and their results can be float32, float16 or bfloat16")
        if not isinstance(self.optimizer, Optimizer | None):
            raise TypeError(f"optimizer is {self.optimizer!r}; pass one like Optimizer('adam')")
        if self.max_gradient is not None and not self.max_gradient >= 0:
            raise ValueError(f"max_gradient is {self.max_gradient}, but must be at least 0")

    def _load_kernels(self) -> None:
        """Not at the first call, which a compiler may be tracing."""
        kernels.load_lookups()
        if not self.frozen:
            self._stepper.load()

    @property
    def frozen(self) -> bool:
        return not (self.anchor if self.optimizer else self.weight).requires_grad

    @frozen.setter
    def frozen(self, frozen: bool) -> None:
        self.requires_grad_(not frozen)
        self._load_kernels()

    def _prefer_huge_pages(self) -> None:
        for tensor in (*self.parameters(), *self.buffers()):
            prefer_huge_pages(tensor)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> EmbeddingTables:
        was_meta = self.weight.is_meta
        super()._apply(fn, recurse)
        if was_meta:  # so this may be `to_empty`, and nothing has been written yet
            self._prefer_huge_pages()
            self._reset_state()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._load_kernels()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Rows are uniform within 1 over the root of their number. States and counts are zeros."""
        for table, (rows, _) in enumerate(self.shapes):
            bound = max(rows, 1) ** -0.5
            self.table(table).uniform_(-bound, bound)
        self._reset_state()

    def _reset_state(self) -> None:
        self.skipped_ids.zero_()
        if self.optimizer and self.optimizer_state:
            self.optimizer_state.reset(self.optimizer.lr)

    # The tables, and the optimizer

    def table(self, table: int) -> Tensor:
        """A `[rows, width]` view of `weight`."""
        start, shape = self.starts[table], self.shapes[table]
        return self.weight[start : start + math.prod(shape)].view(shape)

    def state(self, table: int) -> dict[str, Tensor]:
        """Views of the optimizer's states for one table."""
        return self.optimizer_state.of_table(table) if self.optimizer_state else {}

    def clear_state(self, table: int, rows: Tensor | Sequence[int]) -> None:
        for state in self.state(table).values():
            state.index_fill_(0, torch.as_tensor(rows, dtype=torch.int64, device=state.device), 0)

    def _state(self) -> OptimizerState:
        if self.optimizer_state is None:
            raise RuntimeError("these tables have no optimizer")
        return self.optimizer_state

    @property
    def lr(self) -> float:
        return self._state().rate.item()

    @lr.setter
    def lr(self, lr: float) -> None:
        self._state().rate.fill_(checked_rate(lr))

    @property
    def step(self) -> Tensor:
        """The number of updates so far, as a tensor of one int64."""
        return self._state().earlier_steps

    def configure(self, **settings: float) -> None:
        """Changes settings of the optimizer."""
        self._state()
        changed = self._stepper.with_settings(**settings)
        if "lr" in settings:
            self.lr = changed.lr
        self.optimizer = self._stepper = changed
        self._load_kernels()

    # A call

    def forward(
        self,
        ids: Tensor,
        offsets: Tensor,
        weights: Tensor | None = None,
        batch_sizes: Sequence[Sequence[int]] | None = None,
    ) -> Tensor:
        """`offsets` has the start of each bag, feature by feature, and then the number of ids.

        The result is `[batch, the features' widths]`, or `[ids, width]` with no pooling.
        With `batch_sizes[feature][rank]` it is flat: by rank, then by feature, then by bag.
        """
        if weights is not None and self.pooling is None:
            raise ValueError("weights need pooling")
        if not torch.compiler.is_compiling():
            self._refuse_stale_recomputation()
        blocks = self._blocks(offsets, batch_sizes)
        if self.pooling is None:
            offsets, blocks = _one_bag_each(offsets, blocks)
        kept = None
        if self.skip_bad_ids:
            kept, ids, offsets, weights = self._without_bad_ids(ids, offsets, weights, blocks)
        is_variable = batch_sizes is not None
        lookup = Lookup(
            self._rows, self._widths, self.pooling, blocks, is_variable, self.max_gradient
        )
        found = self._run(lookup, ids, offsets, None if weights is None else weights.float())
        if self.pooling is None and kept is not None:
            found = found.new_zeros(kept.size(0), found.size(1)).index_put((kept,), found)
        if self.pooling is not None and not is_variable:
            found = found.view(blocks.batches[0], blocks.strides[0])
        return found.to(self.output_dtype or self.weight.dtype)

    def _refuse_stale_recomputation(self) -> None:
        """Activation checkpointing repeats a call during backward, and needs the same result."""
        if self.optimizer is None or self.weight.is_inference():
            return
        if torch._C._current_graph_task_id() < 0:
            self._version_read = self.weight._version
        elif self._version_read != self.weight._version:
            raise RuntimeError(
                "this lookup is recomputed after the backward of another has updated the tables, "
                "so its gradients would be wrong; call the tables outside the checkpoint"
            )

    def _blocks(self, offsets: Tensor, sizes: Sequence[Sequence[int]] | None) -> batches.Blocks:
        widths, bags = [self._widths[t] for t in self.features], offsets.numel() - 1
        if sizes is None:
            blocks = batches.side_by_side(self.features, widths, max(bags, 0) // len(widths))
        else:
            blocks = batches.by_rank(self.features, widths, sizes)
        if offsets.dim() != 1 or sum(blocks.batches) != bags:
            needed = f"{len(widths)} features of one batch" if sizes is None else "batch_sizes"
            shape = list(offsets.shape)
            raise ValueError(f"offsets has the shape {shape}, but {needed} need their bags plus 1")
        return blocks

    def _run(self, lookup: Lookup, ids: Tensor, offsets: Tensor, weights: Tensor | None) -> Tensor:
        weight, state, found = self.weight, self.optimizer_state, ids
        trains = torch.is_grad_enabled() and not self.frozen
        if not trains and (weights is None or not weights.requires_grad):
            found = lookup.run(weight.detach(), ids, offsets, weights)
        elif state is None:
            sgd = Update(self._stepper, {}, False) if trains else None
            found = Dense.apply(lookup, sgd, weight, ids, offsets, weights)
        else:
            is_stochastic = self.stochastic_rounding and weight.dtype != torch.float32
            update = Update(self._stepper, state.flat(), is_stochastic) if trains else None
            others = (state.rate, state.earlier_steps, self.anchor)
            found = Fused.apply(lookup, update, weight, ids, offsets, weights, *others)
        return found

    def _without_bad_ids(
        self, ids: Tensor, offsets: Tensor, weights: Tensor | None, blocks: batches.Blocks
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """Which ids are kept, and the call without the others."""
        counts = _ends(offsets, blocks).diff()
        rows = torch.tensor([self._rows[t] for t in blocks.tables], device=ids.device)
        kept = (ids >= 0) & (ids < rows.repeat_interleave(counts, output_size=ids.size(0)))
        before = F.pad(kept.cumsum(0), (1, 0))
        self.skipped_ids += ids.size(0) - before[-1]
        weights = None if weights is None else weights[kept]
        return kept, ids[kept], before.index_select(0, offsets), weights

    # Checkpoints

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.pop(f"{prefix}anchor", None)
        destination[f"{prefix}shapes"] = torch.tensor(self.shapes, device="cpu")

    def _load_from_state_dict(self, saved: Any, prefix: str, *others: Any) -> None:
        """Other tables may have as many elements, so `shapes` is compared before anything is read.
        Frozen tables with no optimizer take the weights of any."""
        shapes = saved.pop(f"{prefix}shapes", None)
        if shapes is not None and (found := [*map(tuple, shapes.tolist())]) != self.shapes:
            raise RuntimeError(f"the checkpoint has tables of {found}, but these are {self.shapes}")
        if self.frozen and self.optimizer is None:
            for key in [key for key in saved if key.startswith(f"{prefix}optimizer_state.")]:
                del saved[key]
        if self.optimizer:
            device = saved.get(f"{prefix}weight", self.anchor).device
            saved[f"{prefix}anchor"] = torch.empty(0, device=device)
        super()._load_from_state_dict(saved, prefix, *others)
        if self.skipped_ids.is_meta:  # `assign=True` may have brought all else from there
            self.skipped_ids = torch.zeros_like(self.skipped_ids, device=self.weight.device)

    def extra_repr(self) -> str:
        trained = "frozen" if self.frozen else self.optimizer or "dense gradient"
        return f"{self.shapes}, pooling={self.pooling!r}, {trained}"


def _ends(offsets: Tensor, blocks: batches.Blocks) -> Tensor:
    """Where the ids of each block start, and where the last ones end."""
    if (batch := blocks.batches[0]) and all(own == batch for own in blocks.batches):
        return offsets[::batch]
    bags = [*blocks.first_bags(), offsets.size(0) - 1]
    return offsets[torch.tensor(bags, device=offsets.device)]


def _one_bag_each(offsets: Tensor, blocks: batches.Blocks) -> tuple[Tensor, batches.Blocks]:
    """Without pooling, only the blocks matter."""
    zeros = [0] * len(blocks.tables)
    return _ends(offsets, blocks), batches.side_by_side(blocks.tables, zeros, 1)
