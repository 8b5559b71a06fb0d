format: 1
namespace: next_item

ops:
  causal_attention:
    doc: Each row attends to the rows of its bag up to itself, weighted by the SiLU of their scores.
    reference: attention.py:causal_attention
    args:
      q: {type: Tensor, dtype: [float32, float64], shape: [N, H, D]}
      k: {type: Tensor, like: q}
      v: {type: Tensor, like: q}
      offsets: {type: Tensor, dtype: int64, shape: [B + 1], holds: offsets within N}
      scale: {type: float, default: 1.0}
    returns:
      out: {like: q}
    steps:
      - map:
          for: [b in B, "i in segment(offsets, b)", h in H]
          let:
            past: range(offsets[b], i + 1)
          write:
            out[i, h]: sum(silu(scale * dot(q[i, h], k[j, h])) * v[j, h] for j in past)
    backward: derived
