# Gradients that pass through conditions, skipped steps and residuals.
format: 1
namespace: conditional_gradients
ops:
  dead_dependence:
    doc: A result depends on an argument only where a constant condition is false.
    args: {x: &x {type: Tensor, dtype: float64, shape: [N, D]}}
    returns: {kept: {like: x}, dead: {like: x}}
    steps:
      - map: {when: 1 > 2, for: i in N, write: {never: "x[i] * x[i]"}}
      - map: {for: i in N, write: {kept: "x[i]", dead: "never[i] if 1 > 2 else 0.0"}}
    backward: derived

  nested_residuals:
    doc: The forward keeps two sums, of which one needs the other.
    args: {lengths: &lengths {type: Tensor, dtype: int64, shape: [B], holds: lengths within N}, x: *x}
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

  one_of_two_uses:
    doc: A sum that the backward keeps reads a temporary's gradient, which an unused result leaves out.
    args: {x: *x, scores: {type: Tensor, like: x, shape: [N]}}
    returns: {rows: {like: x}, numbers: {like: scores}}
    steps:
      - map:
          for: i in N
          let:
            near: range(max(i - 3, 0), i + 1)
            mass: sum(exp(scores[j]) for j in near)
            mean: sum(exp(scores[j]) / mass * dot(x[j // 2], x[j]) for j in near)
          write: {means: mean, rows: "mean * x[i]"}
      - map: {for: i in N, write: {numbers: "means[i // 2]"}}
    backward: derived
