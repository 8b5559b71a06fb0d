format: 1
namespace: biased

ops:
  biased_attention:
    doc: >-
      Causal `silu` attention with two learned biases that all heads share, as in HSTU: one by the
      distance between two rows, and one by the logarithm of the time between them.
    args:
      q: {type: Tensor, dtype: floating, shape: [N, H, D]}
      k: {type: Tensor, like: q}
      v: {type: Tensor, like: q, shape: [N, H, E]}
      offsets: {type: Tensor, dtype: int64, shape: [B + 1], holds: offsets within N}
      scale: {type: float}
      times: {type: Tensor, dtype: int64, shape: [N]}
      by_distance: {type: Tensor, like: q, shape: [P]}
      by_time: {type: Tensor, like: q, shape: [T]}
    returns:
      out: {like: v}
    let:
      gap(j): max(abs(times[i] - times[j]), 1)
      bucket(j): int(log(float(gap(j))) / 0.301)
      bias(j): by_distance[min(i - j, P - 1)] + by_time[min(bucket(j), T - 1)]
      weight(j): silu(scale * dot(q[i, h], k[j, h]) + bias(j))
    steps:
      - map:
          for: [b in B, "i in segment(offsets, b)", h in H]
          write:
            out[i, h]: sum(weight(j) * v[j, h] for j in range(offsets[b], i + 1))
    backward: derived
