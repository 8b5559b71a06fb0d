format: 1
namespace: matrices
ops:
  two_layers:
    args:
      x: {type: Tensor, dtype: floating, shape: [N, K]}
      up: {type: Tensor, like: x, shape: [B, M, K]}
      down: {type: Tensor, like: x, shape: [M, K]}
      offsets: {type: Tensor, dtype: int64, shape: [B + 1], holds: offsets within N}
    returns: {out: {like: x}}
    steps:
      - map:
          for: [b in B, "i in segment(offsets, b)"]
          let: {own: "up[b]"}
          write: {"out[i]": "tanh(x[i] @ own.T) @ down"}
    backward: derived

  square:
    args:
      x: {type: Tensor, dtype: floating, shape: [N, D]}
      w: {type: Tensor, like: x, shape: [D, D]}
    returns: {out: {like: x}}
    steps:
      - map:
          for: i in N
          let:
            centred(row): row - sum(row) / D
            times(row, m): centred(row) @ m
          write: {"out[i]": "times(times(x[i], w), w.T) * max(x[i] @ w.T) + x[i] @ w.T.T"}
    backward: derived

  by_heads:
    args:
      w: {type: Tensor, dtype: floating, shape: [E, H, K, M]}
      x: {type: Tensor, like: w, shape: [N, H * K], view: [N, H, K]}
      back: {type: "Tensor?", like: w, shape: [K * M], view: [K, M]}
      experts: {type: Tensor, dtype: int64, shape: [N], holds: index into w}
    returns: {out: {like: x, shape: [N, H, K]}}
    steps:
      - map:
          for: [i in N, h in H]
          let: {m: "w[experts[i], h]", hidden: "x[i, h] @ m"}
          write: {"out[i, h]": "hidden @ back.T if given(back) else hidden @ m.T"}
    backward: derived

  # The pass `inline` must not put the column in the place of `d`.
  of_a_temporary:
    args:
      x: {type: Tensor, dtype: floating, shape: [N, D]}
      w: {type: Tensor, like: x, shape: [D, D]}
    returns: {out: {like: x}}
    steps:
      - map: {for: d in D, write: {"scaled[d]": "w[d] * d"}}
      - map: {for: i in N, write: {"out[i]": "x[i] @ scaled.T"}}
    backward: derived

  pooled:
    args:
      x: {type: Tensor, dtype: floating, shape: [N, K]}
      w: {type: Tensor, like: x, shape: [M, K]}
      links: {type: Tensor, dtype: bool, shape: [K, M]}
      offsets: {type: Tensor, dtype: int64, shape: [B + 1], holds: offsets within N}
    returns: {out: {like: x, shape: [B, M]}}
    steps:
      - map:
          for: b in B
          let: {bag: "segment(offsets, b)"}
          write:
            out[b]: >-
              max(max((x[k] * (x[k] > 0)) @ w.T for k in bag), -1.0)
              + sum(x[k] for k in bag) @ links
    backward: derived

  of_a_list:
    args:
      x: {type: Tensor, dtype: floating, shape: [N, K]}
      ws: {type: "Tensor[]", like: x, each: g in G, shape: ["M[g]", K]}
    returns: {out: {like: x, shape: [N, G]}}
    steps:
      - map: {for: [i in N, g in G], write: {"out[i, g]": "sum(tanh(x[i] @ ws[g].T))"}}
    backward: derived
