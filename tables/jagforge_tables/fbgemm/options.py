"""The options of FBGEMM's fused tables for what we lack. Each is refused unless it is off."""

from __future__ import annotations

from collections.abc import Mapping
from enum import Enum
from typing import Any

from .unsupported import unsupported

# By the feature, each option with FBGEMM's default. A member of an enumeration goes by its name.
LACKING: dict[str, dict[str, object]] = {
    "caches": {
        "cache_algorithm": "LRU",
        "cache_load_factor": 0.2,
        "cache_sets": 0,
        "cache_reserved_memory": 0.0,
        "cache_precision": None,
        "record_cache_metrics": None,
        "gather_uvm_cache_stats": False,
        "prefetch_pipeline": False,
        "multipass_prefetch_config": None,
    },
    "unified memory": {"uvm_non_rowwise_momentum": False, "uvm_host_mapped": False},
    "this variant of an optimizer": {
        "ensemble_mode": None,
        "emainplace_mode": None,
        "counter_based_regularization": None,
        "cowclip_regularization": None,
        "global_weight_decay": None,
        "extra_optimizer_config": None,
    },
    "a choice of dtype for an optimizer's state": {"optimizer_state_dtypes": None},
    "reports": {"stats_reporter_config": None, "tbe_input_multiplexer_config": None},
    "streaming of rows": {"enable_raw_embedding_streaming": False},
    "other kernels": {"use_experimental_tbe": False, "is_qr_tbe": False},
    "memory that the caller allocates": {"preallocated_host_buffers": None},
}

# No value of these asks for more than the tables do.
SATISFIED = (
    "enforce_hbm",  # tables are always in the device's own memory
    "embedding_table_index_type",  # TorchRec casts to these, and the kernels take both widths
    "embedding_table_offset_type",
    "embedding_shard_info",  # only for reports
    "res_params",  # only for streaming
)


def refuse_lacking(options: Mapping[str, Any]) -> None:
    features = {name: feature for feature, names in LACKING.items() for name in names}
    for name, value in options.items():
        if name in SATISFIED:
            continue
        if name not in features:
            raise TypeError(f"the embedding tables have no option '{name}'")
        plain = value.name if isinstance(value, Enum) else value
        if plain != LACKING[features[name]][name]:
            raise unsupported(f"{features[name]} ({name}={plain})")
