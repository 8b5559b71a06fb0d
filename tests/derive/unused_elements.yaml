# Temporaries with elements that get no gradient, and whose slope is infinite there.
format: 1
namespace: unused_elements

ops:
  by_let:
    args: &rows
      x: {type: Tensor, dtype: float64, shape: [N, D]}
    returns: &same {out: {like: x}}
    let: {t: "sqrt(dot(x[i], x[i]))"}
    steps:
      - map: {for: i in N, write: {"out[i]": "x[i] / t if t > 0 else 0.0"}}
    backward: derived

  by_temporary:
    args: *rows
    returns: *same
    steps:
      - &norms {map: {for: i in N, write: {"t[i]": "sqrt(dot(x[i], x[i]))"}}}
      - &divide {map: {for: i in N, write: {"out[i]": "x[i] / t[i] if t[i] > 0 else 0.0"}}}
    backward: derived

  _norms:
    args: *rows
    returns: {t: {like: x, shape: [N]}}
    steps: [*norms]

  by_call:
    args: *rows
    returns: *same
    steps: [{call: {op: _norms(x), into: t}}, *divide]
    backward: derived

  by_two_temporaries:
    args: *rows
    returns: *same
    steps:
      - map: {for: i in N, write: {"u[i]": "sqrt(dot(x[i], x[i]))"}}
      - map: {for: i in N, write: {"t[i]": "2.0 * u[i] - u[i]"}}
      - *divide
    backward: derived

  by_result:
    args: *rows
    returns: {out: {like: x}, t: {like: x, shape: [N]}}
    steps: [*norms, *divide]
    backward: derived

  # Each of these gives log(x[picks[k]]), or a sum of them.

  read:
    args: &picked
      x: {type: Tensor, dtype: float64, shape: [N]}
      picks: {type: Tensor, dtype: int64, shape: [K], holds: index into x}
    returns: &each_pick {out: {dtype: float64, shape: [K]}}
    steps:
      - &logs {map: {for: i in N, write: {t: "log(x[i])"}}}
      - map: {for: k in K, write: {out: "t[picks[k]]"}}
    backward: derived

  gathered:
    args: *picked
    returns: {out: {like: t, shape: [K]}}
    steps:
      - *logs
      - row_gather: {for: k in K, from: "t[picks[k]]", into: "out[k]"}
    backward: derived

  copied:
    args: *picked
    returns: {out: {like: t, shape: [K]}}
    steps:
      - *logs
      - segment_copy: {for: k in K, from: "picks[k]", length: 1, copy: {out: t}}
    backward: derived

  copied_then_read:
    doc: The copy takes the first element too, but nothing reads it there.
    args: *picked
    returns: *each_pick
    steps:
      - *logs
      - call: {op: _reversed(t), into: backwards}
      - map: {for: k in K, write: {out: "backwards[N - 1 - picks[k]]"}}
    backward: derived

  _reversed:
    args: {values: {type: Tensor, dtype: float64, shape: [N]}}
    returns: {out: {like: values}}
    steps:
      - row_gather: {for: k in N, from: "values[N - 1 - k]", into: "out[k]"}

  squared:
    doc: Its temporary's gradient is a true zero where x is 0 or 1.
    args: *picked
    returns: *each_pick
    steps:
      - map: {for: i in N, write: {t: "sqrt(x[i]) * (x[i] - 1.0)"}}
      - map: {for: k in K, write: {out: "t[picks[k]] ** 2"}}
    backward: derived

  all_read:
    args: *rows
    returns: *same
    steps: [*norms, {map: {for: j in N, write: {"out[j]": "x[j] / t[j]"}}}]
    backward: derived
