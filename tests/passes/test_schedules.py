"""The kernels that the shipped ops run on. An op that lost a tuned one would only be slower."""

import re
from textwrap import dedent

import pytest

from devtools import ROOT
from jagforge.check import read_spec
from jagforge.ir import primitives as p
from jagforge.ir.expr import walk
from jagforge.ir.formula import OpCall, Upstream
from jagforge.ir.graph import reads
from jagforge.passes import lowered
from support import SPEC

# For each op: the kernels that write its results and temporaries, and those of its gradient.
# Steps that only check, or write zeros, are left out. A new op needs no entry, but may have one.
PINNED = {
    "permute_1D_sparse_data": (
        "scan scatter segments segment_copy",
        "scan scatter segment_scatter_add",
    ),
    "permute_2D_sparse_data": ("scan row_gather segment_copy", "scan segment_scatter_add"),
    "permute_2D_sparse_data_input1D": (
        "scan segment_copy segment_copy",
        "scan segment_scatter_add",
    ),
    "keyed_jagged_index_select_dim1": ("scan segments segment_copy", "scan segment_scatter_add"),
    "permute_pooled_embs_auto_grad": ("map segment_copy", "map segment_copy"),
    "expand_into_jagged_permute": ("map scan segment_map", ""),
    "invert_permute": ("scatter", ""),
    "block_bucketize_sparse_features": ("scan scan scan partition", "row_gather"),
    "block_bucketize_sparse_features_inference": ("scan scan scan partition", "row_gather"),
    "block_bucketize_sparse_features_2d_weights": ("scan scan scan partition", "row_gather"),
    "populate_bucketized_permute": ("scan partition", ""),
    "batch_index_select_dim0": ("row_gather", "row_scatter_add"),
    "batch_index_select_dim0_tensor": ("row_gather", "row_scatter_add"),
    "group_index_select_dim0": ("row_gather", "row_scatter_add"),
    "jagged_to_padded_dense": ("segment_copy", "segment_return"),
    "jagged_2d_to_dense": ("segment_copy", "segment_return"),
    "jagged_sum": ("rows", "rows"),
    "jagged_mean": ("rows", "rows"),
    "jagged_max": ("rows", "rows"),
    "gather_pool": ("rows", "rows partition scan add_rows"),
    "gather_dot": ("rows", "rows partition scan add_rows"),
    "jagged_softmax": ("map rows", "rows"),
    "target_attention": ("rows", "rows"),
    "batched_dense_vec_jagged_2d_mul": ("rows", "rows"),
    "add_position_embeddings": ("rows", "rows partition scan add_rows"),
    "jagged_dense_elementwise_mul": ("rows row_gather", "rows partition scan"),
    "jagged_dense_elementwise_add_jagged_output": (
        "rows row_gather",
        "rows partition scan add_rows",
    ),
    "jagged_dense_elementwise_add": ("rows", "map partition scan rows"),
    "asynchronous_complete_cumsum": ("cumulative_sum", "cumulative_sum"),
    "asynchronous_inclusive_cumsum": ("cumulative_sum", "cumulative_sum"),
    "asynchronous_exclusive_cumsum": ("cumulative_sum", "cumulative_sum"),
    "segment_sum_csr": ("segment_sum", "segment_return"),
    "offsets_range": ("scan segment_map", ""),
    "lengths_range": ("scan segment_map", ""),
}


def kernels(op):
    steps = (step for step in lowered(op).steps if step.outputs and step.sink.schedule != "clear")
    return [step.sink.schedule for step in steps]


@pytest.mark.parametrize("name", PINNED)
def test_the_kernels_of(name):
    op = SPEC.ops[name]
    parts = (part for gradient in op.gradients for part in gradient.parts)
    called = dict.fromkeys(part.op for part in parts if isinstance(part, OpCall))
    backward = dict.fromkeys(kernel for other in called for kernel in kernels(SPEC.ops[other]))
    assert (" ".join(kernels(op)), " ".join(backward)) == PINNED[name]


def test_the_backward_of_a_norm_reads_its_rows_in_one_step():
    op = lowered(read_spec(ROOT / "examples/layer_norm.yaml").ops["_backward__layer_norm"])
    assert ["x" in reads(step) for step in op.steps] == [True, False]


def test_a_gradient_is_handed_on_if_the_bags_have_every_row():
    def of_values(op):
        return next(g.formula for g in op.gradients if g.argument == "values")

    spec = read_spec(ROOT / "examples/add_timed_embeddings.yaml")
    assert isinstance(of_values(spec.ops["add_timed_embeddings"]), Upstream)
    assert not isinstance(of_values(SPEC.ops["add_position_embeddings"]), Upstream)


@pytest.mark.parametrize(
    "name",
    ["reorder_batched_ad_lengths", "reorder_batched_ad_indices", "populate_bucketized_permute"],
)
def test_a_kernel_may_do_the_work_of_the_last_step(name):
    *_, step, last = lowered(SPEC.ops[name]).steps
    assert step.sink.defines.name in last.when.reads


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("wanted[c] == counts[c]", "wanted[c] >= counts[c]"),
        ("wanted[c] == counts[c]", "wanted[0] == counts[c]"),
        ("no}", "no, 'wanted[c] < 9': never}"),
        ("[C]}", "[C], holds: index below N}"),
        ("c in 2 * B", "c in 2 * B + 1"),
    ],
)
def test_counts_are_written_if_their_check_does_more_than_compare_them(write, old, new):
    text = """
    format: 1
    namespace: counted
    ops:
      counted:
        args:
          lengths: {type: Tensor, dtype: int64, shape: [B], holds: lengths summing to N}
          ranks: {type: Tensor, dtype: int64, shape: [N]}
          wanted: {type: Tensor, dtype: int64, shape: [C]}
        returns: {places: {like: ranks}}
        steps:
          - partition:
              for: [b in B, "i in N, lengths[b] at a time"]
              bucket: ranks[i]
              buckets: 2
              counts_into: counts
              destination_into: places
          - map: {for: c in 2 * B, require: {"wanted[c] == counts[c]": no}}
    """
    for own, compares in ((text, True), (text.replace(old, new), False)):
        op = lowered(read_spec(write(dedent(own))).ops["counted"])
        assert (op.steps[-1].when.reads != frozenset()) == compares


@pytest.mark.parametrize(
    ("old", "new", "left"),
    [
        ("", "", set()),
        ("P > 0 and A > 0", "A > 0", {"by_position"}),
        ("sqrt(minutes)", "sqrt(minutes - 1)", {"by_age", "does not fit"}),
    ],
)
def test_a_clamped_index_into_a_table_that_has_rows_needs_no_check(write, old, new, left):
    text = (ROOT / "examples/add_timed_embeddings.yaml").read_text().replace(old, new)
    op = lowered(read_spec(write(re.sub("reference: .*", "", text))).ops["add_timed_embeddings"])
    messages = " ".join(e.value for s in op.steps for e in walk(*s.body) if e.op is p.GUARD)
    assert {word for word in ("by_position", "by_age", "does not fit") if word in messages} == left
