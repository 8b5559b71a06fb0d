"""What TorchRec imports from `fbgemm_gpu`, on top of `EmbeddingTables`. `take_over()` serves it.

Where FBGEMM is absent, `MODULES` become its modules. Where it is installed, `replace()` changes
only its two classes of tables for training, and all else stays its own.
"""

from __future__ import annotations

from contextlib import AbstractContextManager
from types import SimpleNamespace

from . import enums, installed
from .codec import QuantizationContext, QuantizedCommCodec
from .permutes import PermutePooledEmbeddings
from .tables import DenseTables, FusedTables
from .unsupported import placeholders

_TRAINING = "split_table_batched_embeddings_ops_training"
_TABLES: dict[str, type] = {
    "SplitTableBatchedEmbeddingBagsCodegen": FusedTables,
    "DenseTableBatchedEmbeddingBagsCodegen": DenseTables,
}


def _named(*classes: type) -> dict[str, object]:
    return {each.__name__: each for each in classes}


_LAYOUT = _named(
    enums.BoundsCheckMode, enums.ComputeDevice, enums.EmbeddingLocation, enums.PoolingMode
)
_TYPES = _named(enums.EmbOptimType, enums.SparseType)
_CACHES = _named(enums.CacheAlgorithm) | placeholders("caches", "MultiPassPrefetchConfig")
_FUSED = {
    **_TABLES,
    **_LAYOUT,
    **_named(enums.CacheAlgorithm, enums.SparseType, enums.WeightDecayMode),
    "OptimType": enums.EmbOptimType,
}
_ON_SSD = "tables on SSD or in a key-value store"
_SSD_TABLES = placeholders(_ON_SSD, "SSDTableBatchedEmbeddingBags")

_CONTENTS: dict[str, dict[str, object]] = {
    _TRAINING: {**_FUSED, "RESParams": SimpleNamespace},  # TorchRec always makes an empty one
    "split_table_batched_embeddings_ops": _FUSED,
    "split_table_batched_embeddings_ops_common": _LAYOUT | _CACHES,
    "split_table_batched_embeddings_ops_inference": {
        **_named(enums.EmbeddingLocation, enums.PoolingMode),
        **placeholders(
            "quantized tables",
            "IntNBitTableBatchedEmbeddingBagsCodegen",
            "rounded_row_size_in_bytes",
        ),
    },
    "split_embedding_configs": _TYPES,
    "permute_pooled_embedding_modules": _named(PermutePooledEmbeddings),
    "permute_pooled_embedding_modules_split": {
        "PermutePooledEmbeddingsSplit": PermutePooledEmbeddings
    },
    "quantize_comm": _named(QuantizationContext, QuantizedCommCodec),
    "quantize_utils": _named(enums.RoundingMode),
    "sparse_ops": {},
    "tbe": {},
    "tbe.cache": {},
    "tbe.cache.kv_embedding_ops_inference": {**placeholders(_ON_SSD, "KVEmbeddingInference")},
    "tbe.config": _LAYOUT,
    "tbe.config.embedding_config": _LAYOUT,
    "tbe.monitoring": {**placeholders("reports", "TBEStatsReporterConfig")},
    "tbe.ssd": {
        "ASSOC": 32,
        **_named(enums.BackendType),
        **_SSD_TABLES,
        **placeholders(_ON_SSD, "EvictionPolicy", "KVZCHParams", "KVZCHTBEConfig"),
    },
    "tbe.ssd.training": {**_SSD_TABLES},
    "tbe.ssd.utils": {},
    "tbe.ssd.utils.partially_materialized_tensor": {
        **placeholders(_ON_SSD, "PartiallyMaterializedTensor")
    },
}
MODULES = {f"fbgemm_gpu.{name}": contents for name, contents in _CONTENTS.items()}


def replace() -> AbstractContextManager[None]:
    return installed.replacing(f"fbgemm_gpu.{_TRAINING}", _TABLES)
