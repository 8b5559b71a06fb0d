# What a user might make of each kind of shipped product. With one dtype, few kernels are compiled.
format: 1
namespace: product_variants

ops:
  capped_attention:
    doc: Softmax attention with capped scores, which fall with the distance at a learned rate.
    args:
      q: &rows {type: Tensor, dtype: bfloat16, shape: [N, H, D]}
      k: {type: Tensor, like: q}
      v: {type: Tensor, like: q}
      slopes: {type: Tensor, like: q, shape: [H]}
      offsets: &bags {type: Tensor, dtype: int64, shape: [B + 1], holds: offsets within N}
    returns: {out: {like: q}}
    let:
      past: range(offsets[b], i + 1)
      score(j): 8 * tanh(dot(q[i, h], k[j, h]) / 32) - slopes[h] * (i - j) / 64
      top: detach(max(score(j) for j in past))
      mass: sum(exp(score(j) - top) for j in past)
    steps:
      - map:
          for: [b in B, "i in segment(offsets, b)", h in H]
          write:
            out[i, h]: sum(exp(score(j) - top) / mass * v[j, h] for j in past)
    backward: derived

  recent_attention:
    doc: No softmax, values from a table, and a mask by time.
    args:
      q: *rows
      k: {type: Tensor, like: q}
      table: {type: Tensor, like: q, shape: [R, H, D]}
      ids: {type: Tensor, dtype: int64, shape: [N], holds: index into table}
      times: {type: Tensor, dtype: int64, shape: [N]}
      offsets: *bags
    returns: {out: {like: q}}
    let:
      bag: segment(offsets, b)
      weight(j): relu(dot(q[i, h], k[j, h])) ** 2 / len(bag)
    steps:
      - map:
          for: [b in B, i in bag, h in H]
          write:
            out[i, h]: >-
              sum(weight(j) * table[ids[j], h] for j in bag if times[i] - 100 < times[j] <= times[i])
    backward: derived

  gated_bmm:
    doc: Each bag's matrix as torch.nn.Linear holds it, and a gate on the product.
    args:
      x: {type: Tensor, dtype: bfloat16, shape: [N, D]}
      w: {type: Tensor, like: x, shape: [B, E, D]}
      gate: {type: Tensor, like: x, shape: [N, E]}
      offsets: *bags
    returns: {out: {like: gate}}
    steps:
      - map:
          for: [b in B, "i in segment(offsets, b)"]
          write:
            out[i]: (x[i] @ w[b].T) * sigmoid(gate[i])
    backward: derived
