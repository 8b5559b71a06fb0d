"""FBGEMM's two modules of tables for training, with all that TorchRec uses of them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any
from uuid import uuid4

import torch
from torch import Tensor, nn

from .. import EmbeddingTables, Optimizer
from . import installed, optimizers, variable_batch
from .enums import (
    BoundsCheckMode,
    ComputeDevice,
    EmbeddingLocation,
    EmbOptimType,
    PoolingMode,
    SparseType,
    WeightDecayMode,
    float_dtype,
)
from .options import refuse_lacking
from .unsupported import unsupported

_POOLING = {"SUM": "sum", "MEAN": "mean", "NONE": None}
_SKIPPING = ("WARNING", "IGNORE", "V2_WARNING", "V2_IGNORE")


class _Tables(nn.Module, metaclass=installed.Replacing):
    def __init__(
        self,
        shapes: Sequence[tuple[int, int]],
        features: Sequence[int] | None,
        pooling_mode: PoolingMode,
        weights_precision: SparseType,
        output_dtype: SparseType,
        device: torch.device,
        **options: Any,
    ) -> None:
        super().__init__()
        self.feature_table_map = list(range(len(shapes)) if features is None else features)
        self.pooling_mode, self.weights_precision = pooling_mode, weights_precision
        self.tables = EmbeddingTables(
            shapes,
            features=self.feature_table_map,
            pooling=_POOLING[PoolingMode(pooling_mode).name],
            dtype=float_dtype(weights_precision, "the precision of a table"),
            output_dtype=float_dtype(output_dtype, "output_dtype"),
            device="meta",
            **options,
        )
        # Nothing is drawn for rows that TorchRec fills, so a seed gives it the same as with FBGEMM.
        self.tables.to_empty(device=device)
        for buffer in self.tables.buffers():
            buffer.zero_()
        self.weights_physical_offsets = list(self.tables.starts)
        self._displaces = bool(installed.displaced)

    def forward(
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None = None,
        feature_requires_grad: Tensor | None = None,
        batch_size_per_feature_per_rank: list[list[int]] | None = None,
        *,
        vbe_output: Tensor | None = None,
        vbe_output_offsets: Tensor | None = None,
        **others: object,
    ) -> Tensor:
        if self._displaces and not installed.displaced:
            raise RuntimeError("these tables need take_over(tables=True), which has been restored")
        for name, value in {"feature_requires_grad": feature_requires_grad, **others}.items():
            if value is not None:
                raise unsupported(f"the argument {name}")
        batch_sizes = batch_size_per_feature_per_rank
        result: Tensor = self.tables(indices, offsets, per_sample_weights, batch_sizes)
        if vbe_output is None and vbe_output_offsets is None:
            return result
        if vbe_output is None or vbe_output_offsets is None or batch_sizes is None:
            raise ValueError("vbe_output needs vbe_output_offsets and a variable batch")
        widths = [self.tables.shapes[table][1] for table in self.feature_table_map]
        sizes = [
            bags * width
            for of_rank in zip(*batch_sizes, strict=True)
            for bags, width in zip(of_rank, widths, strict=True)
        ]
        return variable_batch.write_into(vbe_output, vbe_output_offsets, result, sizes)

    def split_embedding_weights(self) -> list[Tensor]:
        return [self.tables.table(table).detach() for table in range(len(self.tables.shapes))]

    def init_embedding_weights_uniform(self, min_val: float, max_val: float) -> None:
        nn.init.uniform_(self.tables.weight, min_val, max_val)


class DenseTables(_Tables):
    """`DenseTableBatchedEmbeddingBagsCodegen`: one parameter, with a dense gradient."""

    def __init__(
        self,
        embedding_specs: Sequence[tuple[int, int]],
        feature_table_map: Sequence[int] | None = None,
        weights_precision: SparseType = SparseType.FP32,
        pooling_mode: PoolingMode = PoolingMode.SUM,
        use_cpu: bool = False,
        output_dtype: SparseType = SparseType.FP32,
        use_mtia: bool = False,
    ) -> None:
        if use_mtia:
            raise unsupported("MTIA")
        super().__init__(
            embedding_specs,
            feature_table_map,
            pooling_mode,
            weights_precision,
            output_dtype,
            torch.device("cpu" if use_cpu else "cuda"),
        )
        nn.init.normal_(self.weights)
        self.embedding_specs = embedding_specs

    @property
    def weights(self) -> Tensor:
        return self.tables.weight


class FusedTables(_Tables):
    """`SplitTableBatchedEmbeddingBagsCodegen`: backward updates the rows that were read.

    `optimizer` may also be an `Optimizer`, whose own rate is then the default. A bad id raises
    unless `bounds_check_mode` says otherwise, where FBGEMM's default is to train row 0 with it.
    """

    prefetch_pipeline = False

    def __init__(
        self,
        embedding_specs: Sequence[tuple[int, int, EmbeddingLocation, ComputeDevice]],
        feature_table_map: Sequence[int] | None = None,
        *,
        weights_precision: SparseType = SparseType.FP32,
        output_dtype: SparseType = SparseType.FP32,
        pooling_mode: PoolingMode = PoolingMode.SUM,
        device: torch.device | str | int | None = None,
        optimizer: EmbOptimType | Optimizer = EmbOptimType.EXACT_SGD,
        learning_rate: float | None = None,
        weight_decay_mode: WeightDecayMode = WeightDecayMode.NONE,
        stochastic_rounding: bool = True,
        gradient_clipping: bool = False,
        max_gradient: float = 1.0,
        bounds_check_mode: BoundsCheckMode = BoundsCheckMode.FATAL,
        table_names: Sequence[str] | None = None,
        **options: Any,
    ) -> None:
        on_host = _is_on_host(embedding_specs)
        float_dtype(weights_precision, "the precision of a table")  # before its cache is blamed
        if options.get("cache_precision") == weights_precision:  # TorchRec always passes that
            del options["cache_precision"]
        settings = {key: options.pop(key) for key in optimizers.DEFAULTS if key in options}
        refuse_lacking(options)
        if max_gradient != 1.0 and not gradient_clipping:
            raise unsupported("max_gradient by itself", "set gradient_clipping=True")
        if device is None:
            device = "cpu" if on_host else "cuda"
        mode = WeightDecayMode(weight_decay_mode)
        own = optimizers.make_optimizer(optimizer, mode, settings)
        super().__init__(
            [(rows, width) for rows, width, _, _ in embedding_specs],
            feature_table_map,
            pooling_mode,
            weights_precision,
            output_dtype,
            torch.device(device),
            optimizer=own,
            stochastic_rounding=stochastic_rounding,
            max_gradient=max_gradient if gradient_clipping else None,
            skip_bad_ids=BoundsCheckMode(bounds_check_mode).name in _SKIPPING,
        )
        self.set_learning_rate(own.lr if learning_rate is None else learning_rate)
        self.embedding_specs, self.table_names = embedding_specs, table_names
        self.optimizer, self.weight_decay_mode = optimizer, mode
        self.uuid = str(uuid4())
        self._on_host, self._reads_step = on_host, own.reads_step

    # TorchRec takes the weights from the one of these that the tables' location names.

    @property
    def weights_host(self) -> Tensor:
        return self.tables.weight if self._on_host else self.weights_uvm

    @property
    def weights_dev(self) -> Tensor:
        return self.weights_uvm if self._on_host else self.tables.weight

    @weights_dev.setter
    def weights_dev(self, _weights: Tensor) -> None:
        raise unsupported("replacing their storage, as fully sharded 2D parallelism does")

    @property
    def weights_uvm(self) -> Tensor:
        return self.tables.weight.new_empty(0)

    @property
    def bounds_check_warning(self) -> Tensor:
        """The number of bad ids that have been skipped."""
        return self.tables.skipped_ids

    def split_optimizer_states(self) -> list[list[Tensor]]:
        return [list(states.values()) for states in self.get_optimizer_state()]

    def get_optimizer_state(self) -> list[dict[str, Tensor]]:
        """What a checkpoint holds of each table. Without any state the list is empty."""
        states = [self.tables.state(table) for table in range(len(self.tables.shapes))]
        if self._reads_step:
            for own, (rows, _) in zip(states, self.tables.shapes, strict=True):
                if not own:  # TorchRec takes any state but the first for a single number
                    own["unused"] = self.tables.step.new_zeros(rows, dtype=torch.float32)
                own["earlier_steps"] = self.tables.step
        return [own for own in states if own]

    def get_learning_rate(self) -> float:
        return self._meta_lr if self.tables.weight.is_meta else self.tables.lr

    def set_learning_rate(self, lr: float) -> None:
        self.tables.lr = self._meta_lr = lr  # a meta tensor keeps no number

    def set_optimizer_step(self, step: int) -> None:
        self.tables.step.fill_(step)

    def update_hyper_parameters(self, params_dict: Mapping[str, float]) -> None:
        given = {key: value for key, value in params_dict.items() if key != "lr"}
        settings = optimizers.our_settings(self.optimizer, self.weight_decay_mode, given)
        self.tables.configure(**settings)
        if "lr" in params_dict:
            self.set_learning_rate(params_dict["lr"])

    def reset_embedding_weight_momentum(self, *positional: Tensor, **evicted: Tensor) -> None:
        """Zero evicted rows and their states.

        Collision tables call this by keyword, with the numbers of tables as `logical_table_ids`.
        Pruning calls it by position, with the numbers of features there, which may differ.
        """
        if positional:
            raise unsupported("in-training pruning")
        bounds = list(pairwise(evicted["pruned_indices_offsets"].tolist()))
        tables, buffers = evicted["logical_table_ids"].tolist(), evicted["buffer_ids"].tolist()
        for table, buffer in zip(tables, buffers, strict=True):
            rows = evicted["pruned_indices"][slice(*bounds[buffer])]
            self.tables.table(table).index_fill_(0, rows, 0)
            self.tables.clear_state(table, rows)

    def prefetch(self, *_call: object, **_named: object) -> None:
        """There is no cache to fill."""

    def flush(self) -> None:
        """There is no cache to write back."""

    def reset_cache_states(self) -> None:
        """There is no cache to empty."""


def _is_on_host(specs: Sequence[tuple[int, int, EmbeddingLocation, ComputeDevice]]) -> bool:
    locations = {EmbeddingLocation(location).name for _, _, location, _ in specs}
    if "MANAGED_CACHING" in locations or "MANAGED" in locations:
        advice = "limit the planner's compute_kernels to 'fused' and 'dense'"
        raise unsupported("caches or unified memory", advice)
    if "MTIA" in locations or any(device == ComputeDevice.MTIA for *_, device in specs):
        raise unsupported("MTIA")
    if len(locations) > 1:
        raise unsupported("HOST and DEVICE tables in one module", "make a module for each")
    return locations == {"HOST"}
