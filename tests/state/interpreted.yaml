# Forms that differ before any kernel is written, so the interpreter is enough for them.
format: 1
namespace: state_forms
ops:
  optional_product:
    args:
      x: &rows {type: Tensor, dtype: float64, shape: [N, D]}
      u: {type: Tensor, like: x, shape: [D, D]}
      mixes: {type: bool}
    returns: {out: {like: x}}
    steps:
      - scan:
          for: i in N
          state: {h: 0.0}
          next: {h: "x[i] + (h @ u if mixes else h)"}
          write: {"out[i]": next.h}
    backward: derived

  optional_columns:
    args: {x: *rows, u: {type: Tensor, like: x, shape: [D, D]}, mixes: {type: bool}}
    returns: {out: {like: x}}
    steps:
      - scan:
          for: i in N
          state: {h: 0.0}
          next: {h: "h @ u if x[i] < int(mixes) else x[i] + h"}
          write: {"out[i]": next.h}
    backward: derived

  number_from_a_row:
    doc: "`g` stays a number, though it cannot be read until `h` is known to be a row."
    args: {x: *rows}
    returns: {out: {like: x, shape: [N]}}
    steps:
      - scan:
          for: i in N
          state: {g: 1.0, h: 0.0}
          next: {g: "g + mean(tanh(h))", h: "x[i] + g"}
          write: {"out[i]": next.g}
    backward: derived

  roots:
    doc: Nothing uses the last state, whose slope may be infinite.
    args: {x: {type: Tensor, dtype: float64, shape: [N]}}
    returns: {out: {like: x}}
    steps:
      - scan: {for: i in N, state: {h: 1.0}, next: {h: "sqrt(abs(h * x[i]))"}, write: {out: h}}
    backward: derived

  delayed:
    args: {x: {type: Tensor, dtype: float64, shape: [N]}}
    returns: {out: {like: x}}
    steps:
      - scan: {for: i in N, state: {h: 1.0}, next: {h: "x[i - 1] if i > 0 else 0.25"}, write: {out: h}}
    backward: derived

  drawn_factor:
    doc: The gradient of `u` is a tiled product, one of whose factors is drawn.
    args:
      x: *rows
      u: {type: Tensor, like: x, shape: [D, D]}
      offsets: {type: Tensor, dtype: int64, shape: [B + 1], holds: offsets within N}
    returns: {out: {like: x}}
    steps:
      - scan:
          for: [b in B, "i in segment(offsets, b)"]
          state: {h: 0.0}
          next: {h: "x[i] + h @ u.T"}
          write: {"out[i]": "next.h * dropout(0.5, 0.25, b, i)"}
    backward: derived

  copy_rows:
    doc: A step reads the old rows, and the next one the new.
    args:
      table: {type: Tensor, dtype: float64, shape: [R, D], mutable: true}
      to: &ids {type: Tensor, dtype: int64, shape: [N], holds: index into table}
      sources: *ids
    returns: {after: {like: table, shape: [N, D]}}
    steps:
      - map: {for: i in N, update: {"table[to[i]]": "table[sources[i]]"}}
      - map: {for: i in N, write: {"after[i]": "table[sources[i]]"}}

  count_ids:
    doc: The check of `users[i]` moves in front of the update.
    args:
      counts: {type: Tensor, dtype: int64, shape: [U], mutable: true}
      users: {type: Tensor, dtype: int64, shape: [N], holds: index into counts}
    returns: {seen: {like: users}}
    steps:
      - map: {for: r in distinct(users), update: {"counts[r]": "counts[r] + len(occurrences(r))"}}
      - map: {for: i in N, write: {seen: "counts[users[i]]"}}

  averages:
    doc: Its temporary has a row for each id, and not for each row of the table.
    args:
      table: {type: Tensor, dtype: float64, shape: [R, D], mutable: true}
      ids: *ids
      x: {type: Tensor, like: table, shape: [N, D]}
    steps:
      - scan:
          for: [r in distinct(ids), i in occurrences(r)]
          state: {h: "table[r]"}
          next: {h: "(h + x[i]) / 2"}
          last: {"new[position(r)]": h}
      - map: {for: r in distinct(ids), update: {"table[r]": "new[position(r)]"}}

  halve:
    args: {table: {type: Tensor, dtype: float64, shape: [R, D], mutable: true}}
    steps: [map: {for: r in R, update: {"table[r]": "table[r] / 2"}}]
