# Graphs that are easily printed wrongly: with clashing names, or a value outside its guard.
format: 1
namespace: names_and_scopes
ops:
  named_as_the_kernel_is:
    doc: Two values have one name, which C++ already has a use for.
    args: {lengths: &lengths {type: Tensor, dtype: int64, shape: [B], holds: lengths within N}, x: &x {type: Tensor, dtype: float64, shape: [N, D]}}
    returns:
      out: {like: x, shape: [B, B, D]}
    steps:
      - map:
          for: [i in B, j in B]
          cases:
            - {when: "lengths[j] > 1", device: "lengths[j] % 5"}
            - {device: "min(lengths[i], 3)"}
          write: {"out[i, j]": "sum(x[k] for k in segment(lengths, j)) + device % 3"}

  one_hot_of_bags:
    doc: A row tells its bag, so it has only one of the columns, and the others must be zeros.
    args: {lengths: *lengths, x: *x}
    returns:
      out: {like: x, shape: [N, B, D]}
    steps:
      - map: {for: [b in B, "i in segment(lengths, b)"], write: {"out[i, b]": "x[i]"}}

  is_its_loops_own_test:
    doc: >-
      Its backward notes whether a loop is empty, in that loop. It also finds a size that no result has.
    args:
      lengths: *lengths
      x: *x
      picks: {type: Tensor, dtype: int64, shape: [N], holds: index below B}
      weights: {type: Tensor, like: x, shape: [N]}
    returns:
      out: {like: x}
    steps:
      - map:
          for: [b in B, "j in segment(lengths, b)"]
          let: {"term(i)": "erf(sum(x[i] for k in segment(lengths, b) if weights[j] >= 0.0))"}
          write: {"out[j]": "max(max(term(i) for i in segment(lengths, picks[j])), -1.5)"}
    backward: derived

  rows_of_a_choice:
    doc: The number of its rows is a conditional, which C++ binds loosely.
    args: {x: *x}
    returns:
      out: {like: x, shape: [N if N > 2 else 0, D]}
    steps:
      - map: {for: i in (N if N > 2 else 0), write: {out: "exp(x[i])"}}

  tests_a_loop_for_one_gradient:
    doc: That a loop is not empty is a value for one gradient, and the guard of a value for another.
    args:
      lengths: *lengths
      x: *x
      w: {type: Tensor, like: x, shape: [B]}
    returns:
      out: {like: x}
    let:
      bag: segment(lengths, b)
      few: range(start(lengths, b), min(start(lengths, b) + 2, start(lengths, b + 1)))
      near: range(max(b - 3, 0), b + 1)
      top: detach(max(-w[j] for i in few for h in bag))
      mass: sum(exp(-w[j] - top) for i in few for h in bag)
      score: sum(exp(-w[j] - top) / mass * w[b] for i in few for h in bag)
      total: sum(exp(score) for j in near for k in bag)
    steps:
      - map:
          for: [b in B, r in bag]
          write: {"out[r]": "sum(exp(score) / total * max(max(x[(r + 1) % N]), -1.5) for j in near for k in bag)"}
    backward: derived

  precision_of_an_absent_row:
    doc: Without its only rows, nothing asks for float32.
    args:
      w: {type: Tensor, dtype: float64, shape: [B]}
      extra: {type: "Tensor?", dtype: float32, shape: [B, E]}
      E: {type: SymInt, holds: at least 0}
    returns:
      out: {like: w}
    steps:
      - map: {for: b in B, write: {"out[b]": "w[b] - sum(extra[b] if given(extra) else 0.1)"}}

  loop_that_hides_two:
    doc: The maximum's loop is the same as the outer one, on which the inner one depends.
    args:
      rows: {type: "Tensor[]", dtype: float64, shape: ["R[g]", D], each: g in N}
      marks: {type: Tensor, dtype: int64, shape: [K]}
      starts: {type: Tensor, dtype: int64, shape: [N + 1], holds: ascending within K}
    returns: {out: {dtype: float64, shape: [K, D]}}
    steps:
      - map:
          for: [n in N, "b in segment(starts, n)"]
          require: {"(b + marks[b]) % 23 != 7": "{b} is marked"}
          add: {"out[b]": "max(rows[i][0] for i in N)"}
