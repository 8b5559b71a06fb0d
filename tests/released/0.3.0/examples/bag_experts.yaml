# Products of rows with matrices, in both layouts. The hidden rows are never stored.
format: 1
namespace: bag_experts

ops:
  bag_experts:
    doc: Pass each row through two layers. The first is its bag's own, and all share the second.
    args:
      values: {type: Tensor, dtype: floating, shape: [N, D]}
      up: {type: Tensor, like: values, shape: [B, D, H]}
      down: {type: Tensor, like: values, shape: [D, H], doc: As torch.nn.Linear holds it.}
      lengths: {type: Tensor, dtype: [int32, int64], shape: [B], holds: lengths summing to N}
    returns:
      out: {like: values}
    steps:
      - map:
          for: [b in B, "i in segment(lengths, b)"]
          write:
            out[i]: values[i] + gelu(values[i] @ up[b]) @ down.T
    backward: derived
    reference: references.py:bag_experts
    examples:
      - args: {values: [[1.0, 2.0]], up: [[[4.0], [3.0]]], down: [[0.5], [2.0]], lengths: [1]}
        returns: {out: [[6.0, 22.0]]}
