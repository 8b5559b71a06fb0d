# An op for each way in which a load is transposed, or a gradient is passed down.
format: 1
namespace: derived

ops:
  attend:
    args:
      query: {type: Tensor, dtype: floating, shape: [B, D]}
      keys: {type: Tensor, like: query, shape: [N, D]}
      values: {type: Tensor, like: query, shape: [N, E]}
      offsets: &offsets {type: Tensor, dtype: int64, shape: [B + 1], holds: offsets within N}
      scale: {type: float, default: 1.0}
    returns: {pooled: {like: values, shape: [B, E]}}
    steps:
      - map:
          for: b in B
          let:
            bag: segment(offsets, b)
            score(i): scale * dot(query[b], keys[i])
            top: detach(max(score(i) for i in bag))
            mass: sum(exp(score(i) - top) for i in bag)
          write:
            pooled[b]: sum(exp(score(i) - top) / mass * values[i] for i in bag)
    backward: derived

  normalise:
    args:
      x: &rows {type: Tensor, dtype: floating, shape: [N, D]}
      offsets: *offsets
    returns: {y: {like: x}}
    steps:
      - map:
          for: &bags [b in B, "i in segment(offsets, b)"]
          let:
            top: detach(max(x[j] for j in segment(offsets, b)))
            mass: sum(exp(x[j] - top) for j in segment(offsets, b))
          write: {"y[i]": "exp(x[i] - top) / mass"}
    backward: derived

  extremes:
    args: {x: *rows, offsets: *offsets}
    returns: {high: {like: x, shape: [B, D]}, low: {like: x, shape: [B]}}
    steps:
      - map:
          for: b in B
          let: {bag: "segment(offsets, b)"}
          write:
            high[b]: max(x[i] for i in bag) if len(bag) > 0 else 0.0
            low[b]: sum(min(x[i]) for i in bag) if D > 0 else 0.0
    backward: derived

  pool:
    args:
      table: {type: Tensor, dtype: floating, shape: [R, D]}
      ids: {type: Tensor, dtype: int64, shape: [N], holds: index into table}
      offsets: *offsets
      weights: {type: "Tensor?", like: table, shape: [N], default: null}
    returns: {sums: {like: table, shape: [B, D]}}
    steps:
      - map:
          for: b in B
          let: {weight(i): "weights[i] if given(weights) else 1.0"}
          write:
            sums[b]: sum(weight(i) * table[ids[i]] for i in segment(offsets, b))
    backward: derived

  logits:
    args:
      queries: {type: Tensor, dtype: floating, shape: [B, D]}
      table: {type: Tensor, like: queries, shape: [R, D]}
      ids: {type: Tensor, dtype: int64, shape: [B, K], holds: index into table}
    returns: {out: {like: queries, shape: [B, K]}}
    steps:
      - map: {for: [b in B, k in K], write: {"out[b, k]": "dot(queries[b], table[ids[b, k]])"}}
    backward: derived

  causal: &causal
    args:
      q: {type: Tensor, dtype: floating, shape: [N, H, D]}
      k: {type: Tensor, like: q}
      v: {type: Tensor, like: q}
      offsets: *offsets
    returns: {out: {like: v}}
    steps:
      - map:
          for: [b in B, "i in segment(offsets, b)", h in H]
          let:
            silu(x): x * sigmoid(x)
            past: range(offsets[b], i + 1)
          write:
            out[i, h]: sum(silu(dot(q[i, h], k[j, h])) * v[j, h] for j in past)
    backward: derived

  windowed_softmax:
    args:
      q: *rows
      v: {type: Tensor, like: q}
      offsets: *offsets
      window: {type: int, holds: at least 1}
    returns: {out: {like: v}}
    steps:
      - map:
          for: *bags
          let:
            near: range(max(offsets[b], i - window + 1), i + 1)
            weight(j): exp(tanh(dot(q[i], q[j])))
          write:
            out[i]: sum(weight(j) * v[j] for j in near) / sum(weight(j) for j in near)
    backward: derived

  pairs:
    args: {x: *rows, offsets: *offsets}
    returns: {out: {like: x}}
    steps:
      - map:
          for: *bags
          let: {bag: "segment(offsets, b)"}
          write:
            out[i]: x[i] / sum(exp(tanh(dot(x[i], x[j]))) for j in bag if j != i + 1)
    backward: derived

  positions:
    args:
      x: *rows
      offsets: *offsets
      dense: {type: Tensor, like: x, shape: [B, M, D]}
      table: {type: Tensor, like: x, shape: [P, D]}
    returns: {out: {like: x}}
    require: {P > 0: the table is empty}
    steps:
      - map:
          for: *bags
          let: {own: "dense[b, position(i)] if position(i) < M else 1.0"}
          write: {"out[i]": "x[i] * own + table[min(position(i), P - 1)]"}
    backward: derived

  padded:
    args: {x: *rows, offsets: *offsets, M: {type: int, holds: at least 0}}
    returns: {out: {like: x, shape: [B, M, D]}}
    steps:
      - map:
          for: [b in B, m in M]
          write:
            out[b, m]: erf(x[offsets[b] + m]) if m < len(segment(offsets, b)) else 0.0
    backward: derived

  strided_ranges:
    args: {x: *rows, lengths: {type: Tensor, dtype: int64, shape: [B], holds: lengths within N}}
    returns: {out: {like: x, shape: [B, D]}}
    steps:
      - map:
          for: b in B
          write:
            out[b]: sum(x[j] * x[i] for i in segment(lengths, b) for j in range(i // 2, i))
    backward: derived

  branches:
    args:
      x: &vector {type: Tensor, dtype: floating, shape: [N]}
      w: {type: "Tensor?", dtype: floating, shape: [N]}
      twice: {type: bool}
    returns: {y: {like: x}, z: {like: x, when: twice}}
    steps:
      - map:
          for: i in N
          cases:
            - {when: "x[i] > 0", value: "log(x[i]) + sqrt(x[i]) + x[i] ** 1.5"}
            - {when: given(w) and i > 0, value: "max(w[i], x[i - 1]) * abs(x[i])"}
            - {value: "x[i] / (2 + tanh(x[N - 1 - i]))"}
          write: {y: value, square: value * value}
      - map: {when: twice, for: i in N, write: {z: "square[i] * y[i] + x[i]"}}
    backward: derived

  masks:
    args: {x: *rows, gate: {type: Tensor, like: x, shape: [N]}}
    returns: {y: {like: x}}
    steps:
      - map:
          for: i in N
          write: {"y[i]": "log(x[i]) * sqrt(gate[i]) if x[i] > 0 and gate[i] > 0 else x[i] ** 2"}
    backward: derived

  older_patterns:
    args:
      lengths: {type: Tensor, dtype: int64, shape: [B], holds: lengths summing to N}
      x: *vector
      order: {type: Tensor, dtype: int64, shape: [B], holds: index below B}
    returns: {centred: {like: x}, moved: {like: x, shape: [B]}}
    steps:
      - segment_reduce:
          for: &taken [b in B, "i in N, lengths[b] at a time"]
          sum: {total: "x[i]"}
          max: {top: "x[i]"}
          write: {middle: "total * top / lengths[b] if lengths[b] > 0 else 0.0"}
      - segment_map: {for: *taken, write: {centred: "(x[i] - middle[b]) * position(i)"}}
      - scatter: {for: b in B, at: B - 1 - b, write: {moved: "exp(middle[order[b]] / 9)"}}
    backward: derived

  histogram:
    args:
      x: *rows
      bins: {type: Tensor, dtype: int64, shape: [N], holds: index below K}
      K: {type: int, holds: at least 0}
    returns: {sums: {like: x, shape: [K, D]}, counts: {dtype: int8, shape: [K]}}
    steps:
      - map: {for: i in N, add: {"sums[bins[i]]": "x[i] * x[i]", "counts[bins[i]]": 40}}
    backward: derived

  lists:
    args:
      tables: {type: "Tensor[]", each: t in T, dtype: float64, shape: ["R[t]", D]}
      gains: {type: Tensor, dtype: floating, flat: true, shape: [T]}
      sizes: {type: "int[]", shape: [T], holds: at least 0}
      packed: {type: Tensor, dtype: floating, parts: t in T, shape: ["sizes[t]"]}
    returns: {out: {dtype: float64, shape: [T, D]}}
    steps:
      - map:
          for: t in T
          let: {mass: "sum(packed[t][k] ** 2 for k in sizes[t])"}
          write: {"out[t]": "sum(tanh(tables[t][r]) for r in R[t]) * gains[t] + mass"}
    backward: derived

  iterated:
    args: {x: *vector, rate: {type: Tensor, like: x}}
    returns: {y: {like: x}}
    let: {"next(value, k)": "tanh(value * rate[i] + k)"}
    steps: [map: {for: i in N, write: {y: "fold(next, x[i], i % 4)"}}]
    backward: derived

  convolved: # its backward has a loop over the taps inside another
    args:
      lengths: {type: Tensor, dtype: int64, shape: [B], holds: lengths summing to N}
      x: {type: Tensor, dtype: [float32, float64], shape: [N, D]}
      taps: {type: Tensor, like: x, shape: [K, D]}
    returns: {y: {like: x}}
    steps:
      - map:
          for: [b in B, "i in segment(lengths, b)"]
          write: {"y[i]": "tanh(sum(taps[k] * x[i - k] for k in K if k <= position(i)))"}
    backward: derived
