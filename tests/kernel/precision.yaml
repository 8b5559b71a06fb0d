format: 1
namespace: precision
ops:
  shifted:
    args:
      x: {type: Tensor, dtype: float32, shape: [N, D]}
      times: {type: Tensor, dtype: float64, shape: [N]}
    returns: {out: {like: times}}
    steps:
      - map: {for: i in N, write: {"out[i]": "times[i] + sum(x[i])"}}

  mean_time:
    args:
      x: {type: Tensor, dtype: float32, shape: [N, D]}
      times: {type: Tensor, dtype: int64, shape: [N]}
    returns: {out: {dtype: float64, shape: [1]}}
    steps:
      - map:
          for: once in 1
          write:
            out: sum(times[i] * sum(x[i]) for i in N) / sum(sum(x[i]) for i in N)

  # In each of the next three, only a temporary connects the rows with the float64 tensor.
  from_a_number:
    args:
      x: {type: Tensor, dtype: float32, shape: [N, D]}
      times: {type: Tensor, dtype: floating, shape: [N]}
      order: {type: Tensor, dtype: int64, shape: [N]}
    returns: {out: {like: x}}
    steps:
      - map: {for: i in N, write: {picked: "times[order[i]]"}}
      - map: {for: i in N, write: {"out[i]": "tanh((picked[i] + x[i] - picked[0]) / 64)"}}
    backward: derived

  to_a_number:
    args:
      x: {type: Tensor, dtype: float32, shape: [N, D]}
      times: {type: Tensor, dtype: int64, shape: [N]}
    returns: {out: {dtype: float64, shape: [N]}}
    steps:
      - map: {for: i in N, write: {moved: "times[i] + sum(x[i])"}}
      - map: {for: i in N, write: {out: "moved[i] - moved[N - 1 - i]"}}

  through_rows:
    args:
      x: {type: Tensor, dtype: floating, shape: [N, D]}
      times: {type: Tensor, dtype: floating, shape: [N]}
      offsets: {type: Tensor, dtype: int64, shape: [B + 1], holds: offsets within N}
    returns: {out: {like: x}}
    steps:
      - map:
          for: b in B
          write: {"latest[b]": "max(x[i] + times[i] for i in segment(offsets, b))"}
      - map:
          for: [b in B, "i in segment(offsets, b)"]
          write: {"out[i]": "tanh((latest[b] - times[i]) / 64)"}
    backward: derived

  recent:
    args:
      x: {type: Tensor, dtype: float32, shape: [N, D]}
      times: {type: Tensor, dtype: float64, shape: [N]}
    returns: {out: {like: x}}
    steps:
      - map: {for: i in N, write: {"out[i]": "x[i] if times[i] > times[0] else 0.0"}}

  decayed:
    args:
      x: {type: Tensor, dtype: float32, shape: [N, D]}
      times: {type: Tensor, dtype: float64, shape: [N]}
    returns: {out: {like: x}}
    steps:
      - map:
          for: i in N
          write: {"out[i]": "approximate(exp((times[i] - times[0]) / 64)) * x[i]"}
    backward: derived

  exponentials:
    args: {x: {type: Tensor, dtype: float64, shape: [N, D]}}
    returns: {out: {like: x}}
    steps:
      - map: {for: i in N, write: {"out[i]": "exp(x[i])"}}

  like_a_temporary:
    args:
      x: {type: Tensor, dtype: floating, shape: [N, D]}
      times: {type: Tensor, dtype: float64, shape: [N]}
    returns: {out: {like: rows, shape: [N, 1, D]}}
    steps:
      - map: {for: i in N, write: {"rows[i]": "tanh((times[i] + x[i] - times[0]) / 64)"}}
      - segment_copy: {for: i in N, from: N - 1 - i, length: 1, pad_to: 1, copy: {out: rows}}
    backward: derived

  # `rows` is rounded for `out` alone.
  moved_and_read:
    args:
      x: {type: Tensor, dtype: float32, shape: [N, D]}
      times: {type: Tensor, dtype: float64, shape: [N]}
    returns:
      out: {like: rows, shape: [N, 1, D]}
      later: {like: times}
    steps:
      - map: {for: i in N, write: {"rows[i]": "times[i] + x[i]"}}
      - segment_copy: {for: i in N, from: N - 1 - i, length: 1, pad_to: 1, copy: {out: rows}}
      - map: {for: i in N, write: {"later[i]": "sum((rows[i] - rows[N - 1 - i]) ** 2)"}}
    backward: derived
