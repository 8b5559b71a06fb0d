# A scan of each form. scans.py has them as plain loops.
format: 1
namespace: scans
ops:
  gated:
    args:
      x: {type: Tensor, dtype: [float32, bfloat16], shape: [N, D]}
      w: {type: Tensor, like: x, shape: [D, D]}
      u: {type: Tensor, like: w}
      offsets: &bags {type: Tensor, dtype: int64, shape: [B + 1], holds: offsets within N}
      p: {type: float}
    returns: {out: {like: x}, final: {like: x, shape: [B, D]}}
    steps:
      - scan:
          for: [b in B, "i in segment(offsets, b)"]
          state: {h: 0.0}
          let: {z: "sigmoid(x[i] @ w + h @ u)"}
          next: {h: "(1 - z) * h + z * x[i]"}
          write: {"out[i]": "dropout(next.h, p, i)"}
          last: {"final[b]": h}
    backward: derived
    reference: scans.py:gated

  two_phases:
    doc: Two states, of two widths. One product waits for another, and one is transposed.
    args:
      x: &floats {type: Tensor, dtype: float32, shape: [N, D]}
      up: {type: Tensor, like: x, shape: [D, E]}
      bias: {type: Tensor, like: x, shape: [E]}
      start: {type: Tensor, like: x, shape: [B, D]}
      offsets: *bags
    returns: {out: {like: x}}
    steps:
      - scan:
          for: [b in B, "i in segment(offsets, b)"]
          reverse: true
          state: {h: "start[b]", c: 0}
          next:
            c: 0.5 * c + tanh(h @ up + bias) / 4
            h: tanh(next.c @ up.T + x[i])
          write: {"out[i]": next.h}
    backward: derived
    reference: scans.py:two_phases

  running_softmax:
    doc: Numbers beside a row, and a state that is written before it changes.
    args: {x: *floats, offsets: *bags}
    returns: {tops: {like: x, shape: [N]}, pooled: {like: x, shape: [B, D]}}
    steps:
      - scan:
          for: [b in B, "i in segment(offsets, b)"]
          state: {top: -9.0, mass: 1.0, total: 0.0}
          let: {score: "mean(x[i])", old: exp(top - next.top), new: exp(score - next.top)}
          next: {top: "max(top, score)", mass: mass * old + new, total: "total * old + new * x[i]"}
          write: {"tops[i]": top}
          last: {"pooled[b]": total / mass}
    backward: derived
    reference: scans.py:running_softmax

  sessions:
    doc: Integers and a bool, on which a check depends. It has no outer loop.
    args:
      gaps: {type: Tensor, dtype: int64, shape: [N], holds: at least 0}
      weights: {type: Tensor, dtype: float64, shape: [K]}
    returns: {numbers: {dtype: int64, shape: [N]}, total: {like: weights, shape: [1]}}
    steps:
      - scan:
          for: i in N
          state: {session: 0, odd: false, sum: 0.0}
          next:
            session: session + int(gaps[i] > 5)
            odd: not odd
            sum: sum + (weights[session] if odd else 0.0)
          write: {numbers: next.session}
          last: {total: sum}
    backward: derived
    reference: scans.py:sessions

  own_matrices:
    doc: Padded bags whose size no tensor bounds, with heads and a matrix for each.
    args:
      x: {type: Tensor, dtype: float32, shape: [B, L, H, D]}
      u: {type: Tensor, like: x, shape: [H, D, D]}
      lengths: {type: Tensor, dtype: int64, shape: [B], holds: at least 0}
    returns: {final: {like: x, shape: [B, H, D]}}
    steps:
      - scan:
          for: [b in B, g in H, "t in range(0, min(lengths[b], L))"]
          state: {h: 0.0}
          next: {h: "tanh(h @ u[g] + x[b, t, g])"}
          last: {"final[b, g]": h}
    backward: derived
    reference: scans.py:own_matrices

  horner:
    doc: A jagged loop around the one that runs in order.
    args:
      x: {type: Tensor, dtype: float64, shape: [N]}
      factors: {type: Tensor, like: x, shape: [B, K]}
      offsets: *bags
    returns: {out: {like: x}}
    steps:
      - scan:
          for: [b in B, "i in segment(offsets, b)", k in K]
          state: {y: 0.0}
          next: {y: "tanh(y * x[i]) + factors[b, k]"}
          last: {"out[i]": y}
    backward: derived
    reference: scans.py:horner
