format: 1
namespace: adds
ops:
  # Convolutions. test_adds.py has each one's taps, and whether they stop at the ends of a bag.
  by_test:
    args:
      x: {type: Tensor, dtype: [float32, float64], shape: [N, D]}
      w: {type: Tensor, like: x, shape: [K, D]}
      offsets: {type: Tensor, dtype: int64, shape: [B + 1], holds: offsets within N}
    returns: {out: {like: x}}
    let: {y: "sum(w[k] * x[i - k] for k in K if i - k >= offsets[b])"}
    steps:
      - map: {for: [b in B, "i in segment(offsets, b)"], write: {"out[i]": y}}
    backward: derived
  by_position:
    extends: by_test
    let: {y: "sum(w[k] * x[i - k] for k in K if k <= position(i))"}
  by_range:
    extends: by_test
    let: {y: "sum(w[k] * x[i - k] for k in range(0, min(K, position(i) + 1)))"}
  by_window:
    extends: by_test
    let: {y: "sum(w[i - j] * x[j] for j in range(max(offsets[b], i - K + 1), i + 1))"}
  centred:
    extends: by_test
    let:
      j(k): i + k - K // 2
      y: sum(w[k] * x[j(k)] for k in K if offsets[b] <= j(k) < offsets[b + 1])
  dilated:
    extends: by_test
    args: {dilation: {type: int, holds: at least 1, default: 3}}
    let: {y: "sum(w[k] * x[i - k * dilation] for k in K if k * dilation <= position(i))"}
  reversed_with_tanh:
    extends: by_test
    let: {y: "tanh(sum(w[K - 1 - k] * x[i - k] for k in K if k <= position(i)))"}
  over_all_rows:
    args:
      x: {type: Tensor, dtype: [float32, float64], shape: [N, D]}
      w: {type: Tensor, like: x, shape: [K]}
    returns: {out: {like: x}}
    steps:
      - map: {for: i in N, write: {"out[i]": "sum(w[k] * x[i - k] for k in K if i - k >= 0)"}}
    backward: derived
  padded:
    args:
      x: {type: Tensor, dtype: [float32, float64], shape: [N, D]}
      w: {type: Tensor, like: x, shape: [K, D]}
    returns: {out: {like: x, shape: ["max(N - K + 1, 0)", D]}}
    steps:
      - map:
          for: i in max(N - K + 1, 0)
          write: {"out[i]": "sum(w[k] * x[i + k] for k in K)"}
    backward: derived

  # Places that ignore one of their loops
  grouped_heads:
    args:
      q: {type: Tensor, dtype: [float32, float64], shape: [N, H, D]}
      k: {type: Tensor, like: q, shape: [N, "(H + 1) // 2", D]}
      offsets: {type: Tensor, dtype: int64, shape: [B + 1], holds: offsets within N}
    returns: {out: {like: q}}
    steps:
      - map:
          for: [b in B, "i in segment(offsets, b)", h in H]
          let: {key(j): "k[j, h // 2]"}
          write:
            out[i, h]: sum(tanh(dot(q[i, h], key(j))) * key(j) for j in range(offsets[b], i + 1))
    backward: derived
  looked_up_before:
    doc: The last id of a bag is never read, and so may be anything.
    args:
      x: {type: Tensor, dtype: [float32, float64], shape: [N, D]}
      table: {type: Tensor, like: x, shape: [R, D]}
      ids: {type: Tensor, dtype: int64, shape: [N], holds: index into table}
      offsets: {type: Tensor, dtype: int64, shape: [B + 1], holds: offsets within N}
    returns: {out: {like: x}}
    steps:
      - map:
          for: [b in B, "i in segment(offsets, b)"]
          let:
            past: range(offsets[b], i)
            weight(j): exp(dot(x[i], table[ids[j]]))
            mass: sum(weight(j) for j in past)
          write: {"out[i]": "sum(weight(j) / mass * table[ids[j]] for j in past)"}
    backward: derived

  # Reads that are safe only as `j` does not take all the values of `i`
  next_of_earlier:
    args:
      x: {type: Tensor, dtype: [float32, float64], shape: [N]}
      y: {type: Tensor, like: x}
    returns: {out: {like: x}}
    steps:
      - map: {for: i in N, write: {"out[i]": "sum(x[j] * y[j + 1] for j in range(0, i))"}}
    backward: derived
  first_few:
    args:
      x: {type: Tensor, dtype: [float32, float64], shape: [N]}
      w: {type: Tensor, like: x, shape: [K]}
    returns: {out: {like: x}}
    steps:
      - map: {for: i in N, write: {"out[i]": "sum(x[j] * w[j] for j in range(0, min(i + 1, K)))"}}
    backward: derived

  window_that_is_tested:
    doc: The exchanged range and the test must have one `W`, or the kernel declares it twice.
    args:
      x: {type: Tensor, dtype: [float32, float64], shape: [N]}
      W: {type: int, holds: at least 0, default: 2}
    returns: {out: {like: x}}
    steps:
      - map:
          for: i in N
          write: {"out[i]": "sum(x[j] * x[i] for j in range(max(i - W, 0), i + 1) if j >= W)"}
    backward: derived
