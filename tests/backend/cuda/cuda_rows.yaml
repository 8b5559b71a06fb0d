# Each op takes another way through the CUDA kernels for rows.
format: 1
namespace: cuda_rows
ops:
  # Kept dots, a kept row inside a dot, rows within rows, and an optional value under a row's test.
  centred:
    args:
      x: &rows {type: Tensor, dtype: floating, shape: [N, D]}
      y: {type: Tensor, like: x, shape: [N, E]}
      offsets: &offsets {type: Tensor, dtype: int64, shape: [B + 1], holds: offsets within N}
      floor: {type: "Tensor?", like: x, shape: [D], default: null}
    returns:
      pooled: {like: y, shape: [B, E]}
      smooth: {like: x, shape: [B, D]}
    steps:
      - map:
          for: b in B
          let:
            bag: segment(offsets, b)
            middle: sum(x[i] for i in bag) / len(bag)
            score(i): dot(x[i], middle)
            top: max(score(i) for i in bag)
            recent(i): sum(x[j] for j in range(max(offsets[b], i - 1), i + 1))
          write:
            pooled[b]: sum(exp(score(i) - top) * y[i] for i in bag)
            smooth[b]: sum(tanh(recent(i)) for i in bag if x[i] > 0 and given(floor) and x[i] > floor)

  # No rows: exact sums, doubles, a fold, a search, and ranges that only a check makes safe.
  numbers:
    args:
      ids: {type: Tensor, dtype: int64, shape: [N]}
      w: {type: Tensor, dtype: floating, shape: [N]}
      offsets: *offsets
      chosen: {type: Tensor, dtype: int64, shape: [K]}
    returns:
      total: {dtype: int64, shape: [K]}
      best: {like: w, shape: [K]}
      odd: {dtype: bool, shape: [K]}
      mixed: {dtype: int16, shape: [K]}
    steps:
      - map:
          for: k in K
          let:
            bag: segment(offsets, chosen[k])
            top: max(ids[i] for i in bag)
            first: min(i for i in bag if ids[i] == top)
            next(value, n): (value * 3 + n) % 7
            used: chosen[k] >= 0 and len(bag) > 0
          write:
            total[k]: sum(ids[i] for i in bag) if used else 0
            best[k]: w[first] + sum(w[i] for i in bag) if used else 0.0
            odd[k]: used and max(ids[i] % 2 for i in bag) > 0
            mixed[k]: max(fold(next, 1, i % 4) + search(offsets, i) for i in bag) if used else -1

  # Reductions that all iterations have in common, and long ranges that overlap.
  running:
    args: {x: *rows}
    returns: {y: {like: x}}
    steps:
      - map:
          for: i in N
          let:
            top: max(x[j] for j in N)
            above: sum(sum(x[j]) > 0 for j in N)
          write:
            y[i]: (sum(x[j] for j in range(0, i)) - top) / (1 + above)

  # Heads as outer iterations, in bags of bags.
  heads:
    args:
      x: {type: Tensor, dtype: floating, shape: [N, H, D]}
      offsets: *offsets
      users: {type: Tensor, dtype: int32, shape: [U + 1], holds: offsets within B}
    returns: {y: {like: x, shape: [U, H, D]}}
    steps:
      - map:
          for: [u in U, h in H]
          write:
            y[u, h]: sum(x[i, h] for b in segment(users, u) for i in segment(offsets, b))

  # Items whose widths differ.
  norms:
    args:
      xs: {type: "Tensor[]", each: t in T, dtype: floating, shape: ["R[t]", "W[t]"]}
    returns: {y: {dtype: float32, shape: [T]}}
    steps: [map: {for: t in T, write: {"y[t]": "sum(sqrt(dot(xs[t][r], xs[t][r])) for r in R[t])"}}]

  # Its gradient finds each maximum again, and adds rows at any places.
  best_match:
    args:
      query: {type: Tensor, dtype: float32, shape: [B, D]}
      table: {type: Tensor, like: query, shape: [R, D]}
      ids: {type: Tensor, dtype: int64, shape: [N], holds: index into table}
      offsets: *offsets
    returns: {y: {like: query, shape: [B]}}
    steps:
      - map:
          for: b in B
          write:
            y[b]: max(dot(query[b], table[ids[i]]) for i in segment(offsets, b))
    backward: derived

  # A divisor for each bag and column, and the same where a test depends on the last bit.
  shares:
    args:
      x: *rows
      by: {type: Tensor, like: x, shape: [B, D]}
      offsets: *offsets
    returns: {y: {like: x}}
    steps: [map: {for: [b in B, "i in segment(offsets, b)"], write: {"y[i]": "x[i] / by[b]"}}]

  reached:
    args:
      x: {type: Tensor, dtype: float32, shape: [N, D]}
      by: {type: Tensor, like: x, shape: [B, D]}
      offsets: *offsets
    returns: {y: {like: x}}
    steps:
      - map:
          for: [b in B, "i in segment(offsets, b)"]
          write:
            y[i]: 1.0 if x[i] / by[b] >= 1 else 0.0

  # Loads and dots under a condition that differs between the turns of a round.
  sparse_attention:
    args:
      query: {type: Tensor, dtype: [float16, float32], shape: [B, D]}
      table: {type: Tensor, like: query, shape: [R, D]}
      ids: {type: Tensor, dtype: [int32, int64], shape: [N]}
      offsets: *offsets
    returns: {y: {like: query}}
    steps:
      - map:
          for: b in B
          let:
            bag: segment(offsets, b)
            known(i): 0 <= ids[i] < R
            score(i): dot(query[b], table[ids[i]])
            mass: sum(sigmoid(score(i)) for i in bag if known(i) and position(i) % 3 > 0)
          write:
            y[b]: sum(score(i) * table[ids[i]] for i in bag if known(i)) / (1 + mass)

  # Every iteration goes through nearly all rows.
  totals:
    args:
      x: {type: Tensor, dtype: float32, shape: [N, D]}
      count: {type: SymInt, holds: at least 0}
    returns: {y: {like: x, shape: [count, D]}}
    steps: [map: {for: k in count, write: {"y[k]": "sum(x[i] for i in range(k // 9, N))"}}]

  # It sorts its picks, after a check that may have failed.
  scattered:
    args:
      x: *rows
      picks: {type: Tensor, dtype: int64, shape: [N]}
      offsets: *offsets
    returns: {sums: {like: x, shape: [9, D]}}
    steps:
      - row_scatter_add: {for: k in N, from: "x[k]", into: "sums[picks[k]]"}
