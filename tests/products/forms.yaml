# Each op takes a way through the tiles that no shipped or timed op does.
format: 1
namespace: product_forms

ops:
  # Terms that are no products, beside some that are, and a row for each distance.
  relative:
    args:
      q: &rows {type: Tensor, dtype: floating, shape: [N, D]}
      k: {type: Tensor, like: q}
      near: {type: Tensor, like: q, shape: [P, D]}
      offsets: &bags {type: Tensor, dtype: int64, shape: [B + 1], holds: offsets within N}
    returns: {out: {like: q}}
    steps:
      - map:
          for: [b in B, "i in segment(offsets, b)"]
          let:
            at(j): near[min(i - j, P - 1)]
            weight(j): sigmoid(dot(q[i], k[j]) + dot(q[i], at(j)) - sum((q[i] - k[j]) ** 2) / 8)
          write:
            out[i]: sum(weight(j) * (k[j] + at(j)) for j in range(offsets[b], i + 1))
    backward: derived

  # A matrix that is looked up, and a product of single numbers.
  experts:
    args:
      x: *rows
      w: {type: Tensor, like: x, shape: [X, D, M]}
      chosen: {type: Tensor, dtype: int64, shape: [B], holds: index into w}
      offsets: *bags
    returns: {out: {like: x, shape: [N, M]}}
    steps:
      - map:
          for: [b in B, "i in segment(offsets, b)", m in M]
          write:
            out[i, m]: tanh(sum(x[i, d] * w[chosen[b], d, m] for d in D))
    backward: derived

  # Dense, with one head of keys for all, a weight for each key, and a test of the scores.
  thresholded:
    args:
      q: {type: Tensor, dtype: floating, shape: [B, T, H, D]}
      k: {type: Tensor, like: q, shape: [B, S, D]}
      v: {type: Tensor, like: q, shape: [B, S, E]}
      gains: {type: Tensor, like: q, shape: [B, S]}
      bias: {type: Tensor, like: q, shape: [T, S]}
    returns: {out: {like: q, shape: [B, T, H, E]}}
    steps:
      - map:
          for: [b in B, t in T, h in H]
          let:
            score(s): dot(q[b, t, h], k[b, s]) + bias[t, s]
          write:
            out[b, t, h]: sum(score(s) * gains[b, s] * v[b, s] for s in S if score(s) > 0)
    backward: derived

  # Hidden layers that are kept, a function of single numbers, and taps whose number varies.
  layered:
    args:
      x: *rows
      w: {type: Tensor, like: x, shape: [3, D, D]}
      offsets: *bags
    returns: {out: {like: x}}
    steps:
      - map:
          for: [b in B, "i in segment(offsets, b)"]
          write:
            gated[i]: (silu(x[i] @ w[0]) * (x[i] @ w[1])) @ w[2]
      - map:
          for: [b in B, "i in segment(offsets, b)"]
          let:
            taps: range(0, min(position(i) + 1, 3))
          write:
            out[i]: sum(sum(tanh(gated[i - t, d]) * w[t, d] for d in D) for t in taps)
    backward: derived

  # A window that crosses bags, with ids that are checked only where a key is live.
  windowed:
    args:
      x: *rows
      table: {type: Tensor, like: x, shape: [R, D]}
      ids: {type: Tensor, dtype: int64, shape: [N]}
      window: {type: int, holds: at least 0}
    returns: {out: {like: x}}
    steps:
      - map:
          for: i in N
          write:
            out[i]: >-
              sum(tanh(dot(x[i], table[ids[j]])) * x[j]
                  for j in range(i - min(window, N), i + 1) if j >= 0 and ids[j] >= 0)
    backward: derived

  # Attention among the fields of each row, whose loop lies around the tiles and indexes their sums.
  fields:
    args:
      q: {type: Tensor, dtype: floating, shape: [N, T, D]}
      k: {type: Tensor, like: q, shape: [N, S, D]}
      shift: {type: Tensor, like: q, shape: [B]}
      offsets: *bags
    returns: {out: {like: q}}
    steps:
      - map:
          for: [b in B, "i in segment(offsets, b)", t in T]
          write:
            out[i, t]: sum(tanh(dot(q[i, t], k[i, s]) + shift[b]) * k[i, s] for s in S)
    backward: derived

  # One query for each bag and head, whose keys are projected in a step before.
  pooled:
    args:
      q: {type: Tensor, dtype: floating, shape: [B, H, D]}
      x: {type: Tensor, like: q, shape: [N, H, F]}
      w: {type: Tensor, like: q, shape: [F, D]}
      offsets: *bags
    returns: {out: {like: q, shape: [B, H, F]}}
    steps:
      - map:
          for: [b in B, h in H]
          let:
            bag: segment(offsets, b)
            score(j): dot(q[b, h], x[j, h] @ w)
            top: detach(max(score(j) for j in bag))
            mass: sum(exp(score(j) - top) for j in bag)
          write:
            out[b, h]: sum(exp(score(j) - top) / mass * x[j, h] for j in bag)
    backward: derived

  # A weight that is looked up, whose gradient is a dot of each key's sum.
  weighted_keys:
    args:
      q: {type: Tensor, dtype: floating, shape: [N, H, D]}
      k: {type: Tensor, like: q, shape: [N, D]}
      weights: {type: Tensor, like: q, shape: [R]}
      ids: {type: Tensor, dtype: int64, shape: [N], holds: index below R}
    returns: {out: {like: q}}
    steps:
      - map:
          for: [i in N, h in H]
          let:
            score(j): dot(q[i, h], k[j] * weights[ids[j]])
            top: detach(max(score(j) for j in N))
            mass: sum(exp(score(j) - top) for j in N)
          write:
            out[i, h]: sum(exp(score(j) - top) / mass * k[j] for j in N)
    backward: derived
