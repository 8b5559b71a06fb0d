# Ops whose backward has other loops around a sum than its forward has.
format: 1
namespace: repeats
ops:
  softmax_attention:
    args:
      q: {type: Tensor, dtype: float64, shape: [N, D]}
      k: {type: Tensor, like: q}
      offsets: {type: Tensor, dtype: int64, shape: [B + 1], holds: offsets within N}
    returns: {out: {like: q}}
    let:
      bag: segment(offsets, b)
      keys: range(offsets[b], i + 1)
      weight(j): exp(dot(q[i], k[j]))
      y: sum(weight(j) / sum(weight(t) for t in keys) * k[j] for j in keys)
    steps:
      - map: {for: [b in B, i in bag], write: {"out[i]": y}}
    backward: derived
  looked_up_keys:
    doc: Its sums have guards.
    extends: softmax_attention
    args: {ids: {type: Tensor, dtype: int64, shape: [N], holds: index into k}}
    let: {weight(j): "exp(dot(q[i], k[ids[j]])) if ids[j] != ids[i] else 1.0"}
  gated_attention:
    doc: The backward needs the whole row of each query, for each key.
    extends: softmax_attention
    let: {y: "q[i] * tanh(sum(weight(j) * k[j] for j in bag))"}
  tested_score:
    doc: The backward tests each score again for each of its columns.
    extends: softmax_attention
    let:
      score(j): sum(q[i, d] * k[j, d] for d in D)
      y: sum((score(j) if tanh(score(j)) > 0.1 else 0.0) * k[j] for j in keys)
  pairs_of_pairs:
    doc: The backward needs a number for each pair of rows, for each third row.
    extends: softmax_attention
    let: {y: "sum(tanh(sum(tanh(dot(q[i] * k[j], k[t])) for t in bag)) * q[j] for j in bag)"}
  convolution_with_tanh:
    extends: softmax_attention
    args: {w: {type: Tensor, like: q, shape: [K, D]}}
    let: {y: "tanh(sum(w[t] * k[i - t] for t in K if t <= position(i)))"}
  many_temperatures:
    doc: The forward shares each score among the temperatures.
    extends: softmax_attention
    args: {heat: {type: Tensor, like: q, shape: [K]}}
    let: {y: "sum(sum(tanh(heat[t] * dot(q[i], k[j])) for j in bag) for t in K) * q[i]"}
  checked_mask:
    doc: Where its test of each row is needed depends on that test.
    extends: softmax_attention
    args:
      kinds: {type: Tensor, dtype: int64, shape: [N], holds: index below 3}
      w: {type: Tensor, like: q, shape: [D, D]}
      places: {type: Tensor, like: q, shape: [P, D]}
    let:
      seen(j): kinds[i] != kinds[j]
      score(j): dot(q[i], k[j] + places[j % P])
      top: detach(max(score(j) for j in bag if seen(j)))
      mass: sum(exp(score(j) - top) for j in bag if seen(j))
      share(j): exp(score(j) - top) / mass
    returns: {out: {like: q}, other: {like: q}}
    steps:
      - map:
          for: [b in B, i in bag]
          write:
            out[i]: sum(share(j) * k[j] for j in bag if seen(j)) * k[i]
            other[i]: sum(share(j) * (k[kinds[j]] @ w) for j in bag if seen(j))
  strided_window:
    doc: Its mask and its range both need checks, so the guards of its backward have loops.
    args:
      q: {type: Tensor, dtype: float64, shape: [N, D]}
      k: {type: Tensor, like: q, shape: [M, D]}
      r: {type: Tensor, like: q, shape: [N, E]}
      s: {type: Tensor, like: q, shape: [M, E]}
      weight: {type: Tensor, like: q, shape: [N]}
      w: {type: Tensor, like: q, shape: [D, E]}
      places: {type: Tensor, like: q, shape: [P, E]}
      offsets: {type: Tensor, dtype: int32, shape: [B + 1], holds: offsets within N}
      keys: {type: Tensor, dtype: int64, shape: [B + 1], holds: offsets within M}
      W: {type: int, holds: at least 0}
    returns: {out: {like: q, shape: [N, E]}, other: {like: q, shape: [N, E]}}
    steps:
      - map:
          for: [b in B, "i in segment(offsets, b)"]
          let:
            own: keys[b] + (i - offsets[b])
            window: range(max(keys[b], own - W), min(own + 1, keys[b + 1]))
            seen(j): not (own - j) % 3 == 0
            score(j): dot(q[i], k[j]) / (1 + abs(dot(r[i], s[j]) + weight[i]))
            top: max(score(j) for j in window if seen(j))
            mass: sum(exp(score(j) - top) for j in window if seen(j))
          write:
            out[i]: sum(exp(score(j) - top) * (k[j] @ w) for j in window if seen(j)) / max(mass, 0.5)
            other[i]: silu(sum(score(j) * (s[j] + places[(j - keys[b]) % P]) for j in window if seen(j)))
    backward: derived
  wrapped_bags:
    doc: The range needs a check, which is not run if there is no temperature.
    args:
      q: {type: Tensor, dtype: float64, shape: [M, D]}
      k: {type: Tensor, like: q, shape: [N, D]}
      heat: {type: Tensor, like: q, shape: [T]}
      offsets: {type: Tensor, dtype: int64, shape: [B + 1], holds: offsets within N}
    returns: {out: {like: q, shape: [M]}}
    steps:
      - map:
          for: [m in M, t in T]
          add:
            out[m]: sum(tanh(heat[t] * dot(q[m], k[j])) for j in segment(offsets, m % B))
    backward: derived
  checked_windows:
    doc: Where it is not needed, `m % N` may divide by zero.
    args:
      q: {type: Tensor, dtype: float64, shape: [M, D]}
      k: {type: Tensor, like: q, shape: [N, D]}
      heat: {type: Tensor, like: q, shape: [T]}
      W: {type: int, holds: at least 0}
    returns: {out: {like: q, shape: [M]}}
    steps:
      - map:
          for: [m in M, t in T]
          let:
            total: sum(tanh(heat[t] * dot(q[m], k[j])) for j in range(m % N, min(m % N + W, N)))
          add:
            out[m]: total if heat[t] > 0 else 0.0
    backward: derived
  shared_keys:
    doc: A tile of keys loops over the bags, so its heads cannot share one mask.
    args:
      q: {type: Tensor, dtype: float64, shape: [N, H, D]}
      k: {type: Tensor, like: q, shape: [M, H, D]}
      v: {type: Tensor, like: q, shape: [M, H, E]}
      weight: {type: Tensor, like: q, shape: [M]}
      offsets: {type: Tensor, dtype: int64, shape: [B + 1], holds: offsets within N}
    returns: {out: {like: q, shape: [N, H, E]}}
    steps:
      - map:
          for: [b in B, "i in segment(offsets, b)", h in H]
          let:
            score(j): tanh(dot(q[i, h], k[j, h]))
          write:
            out[i, h]: sum(score(j) * (v[j, h] * weight[j]) for j in M if (position(i) - j) % 3 == 0)
    backward: derived
  loops_in_loops:
    doc: For the gradient of `x`, a tile goes through the bags, and through the rows of each.
    args:
      x: {type: Tensor, dtype: float64, shape: [H, D]}
      w: {type: Tensor, like: x, shape: [N, D, E]}
      bias: {type: Tensor, like: x, shape: [B, G, E]}
      offsets: {type: Tensor, dtype: int64, shape: [B + 1], holds: offsets within N}
    returns: {out: {like: x, shape: [B, E]}}
    steps:
      - map:
          for: [b in B, "i in segment(offsets, b)", h in H, t in G]
          add: {"out[b]": "tanh(x[h] @ w[i] + bias[b, t])"}
    backward: derived
  own_candidates:
    doc: The terms of the bias's gradient are doubles, and a tile must make them a row.
    args:
      x: {type: Tensor, dtype: float64, shape: [N, D]}
      k: {type: Tensor, like: x, shape: [B, N, S, D]}
      bias: {type: Tensor, like: x, shape: [S]}
      v: {type: Tensor, like: x, shape: [H, S, E]}
      offsets: {type: Tensor, dtype: int64, shape: [B + 1], holds: offsets within N}
    returns: {out: {like: x, shape: [N, H, E]}}
    steps:
      - map:
          for: [b in B, "i in segment(offsets, b)", h in H]
          write:
            out[i, h]: sum(tanh(dot(x[i], k[b, i, s]) + bias[s]) * v[h, s] for s in S if s <= i + 1)
    backward: derived
  picked_bags:
    doc: A temporary for each query and each row of all bags would be too large.
    args:
      q: {type: Tensor, dtype: float64, shape: [M, D]}
      table: {type: Tensor, like: q, shape: [R, D]}
      ids: {type: Tensor, dtype: int64, shape: [N], holds: index into table}
      offsets: {type: Tensor, dtype: int64, shape: [B + 1], holds: offsets within N}
      picks: {type: Tensor, dtype: int64, shape: [M], holds: index below B}
    returns: {out: {like: q}}
    steps:
      - map:
          for: m in M
          write: {"out[m]": "sum(q[m] * table[ids[j]] for j in segment(offsets, picks[m]))"}
    backward: derived
  folded:
    args:
      x: {type: Tensor, dtype: float64, shape: [N]}
      T: {type: int, holds: at least 0}
    returns: {out: {like: x}}
    steps:
      - map:
          for: i in N
          let: {"next(h, t)": "tanh(h + x[i])"}
          write: {out: "fold(next, 0.0, T)"}
    backward: derived
