# Attention between the rows of each bag, with no softmax and no padding. Each row sees itself and
# the rows before it. No matrix of scores is ever stored.
format: 1
namespace: causal

ops:
  causal_attention:
    doc: For each row and head, sum the values up to it, each times `silu(scale * dot(q, k))`.
    args:
      q: {type: Tensor, dtype: floating, shape: [N, H, D]}
      k: {type: Tensor, like: q}
      v: {type: Tensor, like: q, shape: [N, H, E]}
      offsets: {type: Tensor, dtype: [int32, int64], shape: [B + 1], holds: offsets within N}
      scale: {type: float, default: 1.0}
    returns:
      out: {like: v}
    steps:
      - map:
          for: [b in B, "i in segment(offsets, b)", h in H]
          let:
            past: range(offsets[b], i + 1)
          write:
            out[i, h]: sum(silu(scale * dot(q[i, h], k[j, h])) * v[j, h] for j in past)
    backward: derived
    reference: references.py:causal_attention
    examples:
      - args:
          q: [[[0.0]], [[40.0]]]
          k: [[[1.0]], [[2.0]]]
          v: [[[3.0]], [[0.5]]]
          offsets: [0, 2]
        returns: {out: [[[0.0]], [[160.0]]]}
