# Rows of parts and slices, in other forms than those of the embedding tables.
format: 1
namespace: pieces
ops:
  windows:
    args:
      signal: {type: Tensor, dtype: [float32, bfloat16], shape: [N]}
      taps: {type: Tensor, like: signal, shape: [W]}
      hop: {type: SymInt, holds: at least 1}
    returns:
      framed: {like: signal, shape: ["max((N - W) // hop + 1, 0)", W]}
    steps:
      - map:
          for: i in max((N - W) // hop + 1, 0)
          write:
            framed[i]: "taps * signal[i * hop : i * hop + W]"

  normalized:
    args:
      x: &parts {type: Tensor, dtype: float32, parts: t in T, shape: [B, "widths[t]"], side_by_side: across}
      B: &size {type: SymInt, holds: at least 0}
      widths: &sizes {type: "SymInt[]", shape: [T], holds: at least 0}
      across: {type: bool}
    returns:
      out: {like: x, parts: t in T, shape: [B, "widths[t]"], side_by_side: not across}
      tops: {dtype: float32, parts: t in T, shape: [B]}
    steps:
      - map:
          for: [t in T, b in B]
          write:
            out[t][b]: x[t][b] - mean(x[t][b])
            tops[t][b]: x[t][b, 0] if widths[t] > 0 else len(x[t])

  overwrite:
    args:
      x: {type: Tensor, dtype: float32, mutable: true, parts: t in T, shape: ["rows[t]", "widths[t]"]}
      counts: {type: Tensor, dtype: int32, mutable: true, parts: t in T, shape: ["rows[t]"]}
      tables: {type: Tensor, dtype: int64, shape: [N], holds: index below T}
      ids: {type: Tensor, dtype: int64, shape: [N]}
      rows: *sizes
      widths: *sizes
    steps:
      - map:
          for: i in N
          let: {t: "tables[i]", row: "x[t][ids[i]]"}
          update:
            counts[t][ids[i]]: wrap(counts[t][ids[i]] + 1)
            x[t][ids[i]]: row + x[t][0] + sum(row)

  rounded:
    args:
      x: {type: Tensor, dtype: float32, shape: [N, D]}
      model: {type: Tensor, dtype: floating, shape: [M]}
    returns:
      rows: {like: x}
      numbers: {dtype: float64, shape: [N]}
    steps:
      - map:
          for: i in N
          write:
            rows[i]: round_randomly(x[i], model, i)
            numbers[i]: round_randomly(x[i, 0] if D > 0 else 0.0, model, i, 0)

  descend:
    args:
      x: {type: Tensor, dtype: float32, mutable: true, shape: [R, D]}
      ids: {type: Tensor, dtype: int64, shape: [N], holds: index below R}
      grads: {type: Tensor, dtype: float32, shape: [N, D]}
    steps:
      - map:
          for: r in distinct(ids)
          update:
            x[r]: x[r] - sum(grads[i] for i in occurrences(r))
