# The smallest form of each op that random ops have shown to be compiled wrongly.
format: 1
namespace: found
ops:
  absent_total:
    doc: Measured runs, and an integer that is absent.
    args:
      lengths: &lengths {type: Tensor, dtype: int64, shape: [B], holds: lengths within N}
      x: &x {type: Tensor, dtype: float64, shape: [N, D]}
      rows: {type: "SymInt?"}
    returns:
      out: {like: x, shape: [M, D]}
    steps:
      - segment_copy:
          for: b in B
          from: start(lengths, b)
          length: lengths[b]
          total: {name: M, given: rows}
          copy: {out: x}

  compared_conditions:
    doc: The fake function compares two symbolic conditions.
    args: {x: *x, flag: {type: bool}}
    returns:
      out: {like: x, when: (N > 2) == flag}
    steps:
      - map: {for: i in N, write: {out: "x[i]"}}

  optional_beside_offsets:
    doc: The offsets define B, though only the optional argument has it by itself.
    args:
      weights: {type: "Tensor?", dtype: float64, shape: [B]}
      offsets: &offsets {type: Tensor, dtype: int64, shape: [B + 1], holds: offsets within N}
      x: *x
    returns:
      out: {like: x, shape: [B]}
    steps:
      - map: {for: b in B, write: {out: "weights[b] if given(weights) else 1.0"}}

  dead_dependence:
    doc: A result depends on an argument only where a constant condition is false.
    args: {x: *x}
    returns: {kept: {like: x}, dead: {like: x}}
    steps:
      - map: {when: 1 > 2, for: i in N, write: {never: "x[i] * x[i]"}}
      - map: {for: i in N, write: {kept: "x[i]", dead: "never[i] if 1 > 2 else 0.0"}}
    backward: derived

  nested_residuals:
    doc: The forward keeps two sums, of which one needs the other.
    args: {lengths: *lengths, x: *x}
    returns:
      out: {like: x}
    steps:
      - map:
          for: [b in B, "i in segment(lengths, b)"]
          let:
            top: max(0.5 for j in segment(lengths, b))
            mass: sum(exp(0.5 - top) for j in segment(lengths, b))
          write:
            out[i]: sum(exp(0.5 - top) / mass * x[b % N] for j in segment(lengths, b))
    backward: derived

  skipped_rows:
    doc: The rows of a step that may be skipped go with other rows, and pass a gradient on.
    args: {x: *x, flag: {type: bool}}
    returns:
      out: {like: x}
    steps:
      - map: {when: flag, for: i in N, write: {squares: "x[i] * x[i]"}}
      - map: {for: i in N, write: {out: "squares[N - 1 - i] + x[i] if flag else x[i]"}}
    backward: derived

  named_divisor:
    doc: A row kernel divides by a size.
    args: {x: *x, rows: {type: SymInt, holds: at least 0}}
    returns:
      out: {like: x, shape: [rows, D]}
    steps:
      - map: {for: i in rows, write: {out: "x[i % N]"}}

  order_of_checks:
    doc: Two checks in a ragged loop, of which the second is the same in each iteration.
    args:
      offsets: *offsets
      ids: {type: Tensor, dtype: int64, shape: [N], holds: index below B}
      picks: {type: Tensor, dtype: int64, shape: [B], holds: index below N}
      x: *x
    returns:
      out: {like: x}
    steps:
      - map:
          for: [b in B, "i in segment(offsets, b)"]
          require: {"ids[i] % 3 > 0": "ids[{i}] is a multiple of 3"}
          write: {"out[i]": "x[picks[b] + 1]"}

  grouped_terms:
    doc: Terms that are added at any place have a search, and a range from an inner variable.
    args: {offsets: *offsets, x: *x}
    returns:
      out: {like: x}
    steps:
      - map:
          for: [b in B, "i in segment(offsets, b)"]
          add:
            out[i // 2]: sum(x[b % N] for j in range(max(i - 3, 0), i + 1) if search(offsets, j) > 0)

  _counts_sizes:
    args:
      x: *x
      sizes: &sizes {type: "int[]?", shape: [T], holds: at least 0}
      T: &count {type: SymInt, holds: at least 0}
    returns:
      out: {dtype: int64, shape: [T]}
    steps:
      - map: {for: t in T, write: {out: "sizes[t] if given(sizes) else 2"}}

  passes_an_absent_list:
    doc: The called op checks the entries that the list has, not those that its shape names.
    args: {x: *x, sizes: *sizes, T: *count}
    returns:
      out: {dtype: int64, shape: [T]}
    steps:
      - call: {op: _counts_sizes(...), into: out}

  needed_by_its_own_test:
    doc: A loop's condition has a value that the loop's term needs too.
    args:
      lengths: *lengths
      x: *x
    returns:
      out: {like: x, shape: [B, B, D]}
    let: {"next(value, k)": "value % 50 + len(segment(lengths, j))"}
    steps:
      - map:
          for: [i in B, "j in range(1, B)"]
          cases:
            - {when: i < j, c: "fold(next, len(segment(lengths, j)), j % 4)"}
            - {c: "lengths[j] // max(len(segment(lengths, j)), 1)"}
          write:
            out[i, j]: max(max(x[k] * x[min(j, N - 1)] for k in segment(lengths, i) if overflows(c * 3)), -1.5)
    backward: derived

  named_as_the_kernel_is:
    doc: Two values have one name, which C++ already has a use for.
    args: {lengths: *lengths, x: *x}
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

  place_in_its_own_test:
    doc: The loop variable that places a gradient is also read by the test for that gradient.
    args:
      pairs: {type: Tensor, dtype: float64, shape: [K, K, D]}
      flags: {type: Tensor, dtype: bool, shape: [K]}
      first: {type: bool}
    returns:
      out: {like: pairs, shape: [K, D]}
    steps:
      - map: {for: k in K, write: {out: "min(pairs[k, k], 0.5) if (first if flags[0] else flags[k]) else 1.0"}}
    backward: derived

  segments_of_a_difference:
    doc: The number of segments has no lower bound of its own.
    args:
      x: {type: Tensor, dtype: int64, shape: [K]}
      offsets: {type: Tensor, dtype: int64, shape: [K - 1 + 1], holds: offsets within T}
      ids: {type: Tensor, dtype: int64, shape: [T]}
    returns:
      out: {like: ids}
    steps:
      - map: {for: [k in K - 1, "j in segment(offsets, k)"], write: {"out[j]": "ids[j] * 2"}}

  keeps_a_sum_and_counts:
    doc: It keeps a residual named for a sum, beside a checked sum of integers.
    args: {lengths: *lengths, x: *x}
    returns:
      out: {like: x}
      counts: {dtype: int16, shape: [B]}
    steps:
      - map:
          for: [b in B, "i in segment(lengths, b)"]
          write: {"out[i]": "x[i] * sum(dot(x[i], x[j]) for j in segment(lengths, b)) ** 2"}
          add: {"counts[b]": 1}
    backward: derived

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

  read_at_the_end:
    doc: Its guards become a step of their own. On CUDA, the reads must wait for that.
    args:
      w: {type: Tensor, dtype: float64, shape: [B]}
      picks: {type: Tensor, dtype: int64, shape: [B]}
    returns:
      out: {like: w}
    steps:
      - map: {for: b in B, write: {"out[b]": "w[picks[b]]"}}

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
