"""What an optimizer keeps from step to step."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from .optimizer import Optimizer


class OptimizerState(nn.Module):
    """A flat buffer for each of the optimizer's states, with the tables end to end."""

    rate: Tensor
    earlier_steps: Tensor

    def __init__(
        self, optimizer: Optimizer, shapes: Sequence[tuple[int, int]], device: torch.device
    ) -> None:
        super().__init__()
        self.register_buffer("rate", torch.empty(1, dtype=torch.float64, device=device))
        self.register_buffer("earlier_steps", torch.empty(1, dtype=torch.int64, device=device))
        self._shapes: dict[str, list[list[int]]] = {}
        for name in optimizer.state_names:
            if hasattr(self, name):
                raise ValueError(f"a state cannot be named '{name}', as every nn.Module has that")
            types = [optimizer.state_type(name, *shape) for shape in shapes]
            self._shapes[name] = [shape for shape, _ in types]
            size = sum(map(math.prod, self._shapes[name]))
            self.register_buffer(name, torch.empty(size, dtype=types[0][1], device=device))

    def reset(self, lr: float) -> None:
        for buffer in self.buffers():
            buffer.zero_()
        self.rate.fill_(lr)

    def flat(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in self._shapes}

    def of_table(self, table: int) -> dict[str, Tensor]:
        views = {}
        for name, shapes in self._shapes.items():
            start, size = sum(map(math.prod, shapes[:table])), math.prod(shapes[table])
            views[name] = getattr(self, name)[start : start + size].view(shapes[table])
        return views

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> OptimizerState:
        """A model's `.half()` is meant for its weights, and must not round these."""

        def keeping_dtype(tensor: Tensor) -> Tensor:
            new = fn(tensor)
            return new if new.dtype == tensor.dtype else tensor.to(new.device)

        super()._apply(keeping_dtype, recurse)
        return self
