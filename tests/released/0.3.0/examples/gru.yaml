# A recurrence whose state meets a matrix. The products of `x` are made beforehand, for all rows.
format: 1
namespace: gru

ops:
  gru:
    doc: One layer of `torch.nn.GRU` along each bag, with that module's weights.
    args:
      x: {type: Tensor, dtype: floating, shape: [N, D]}
      offsets: {type: Tensor, dtype: int64, shape: [B + 1], holds: offsets within N}
      weight_ih: {type: Tensor, like: x, shape: [3 * H, D], view: [3, H, D]}
      weight_hh: {type: Tensor, like: x, shape: [3 * H, H], view: [3, H, H]}
      bias_ih: {type: Tensor, like: x, shape: [3 * H], view: [3, H]}
      bias_hh: {type: Tensor, like: x, shape: [3 * H], view: [3, H]}
    returns:
      out: {like: x, shape: [N, H]}
      final: {like: x, shape: [B, H]}
    steps:
      - scan:
          for: [b in B, "i in segment(offsets, b)"]
          state: {h: 0.0}
          let:
            of_input(gate): x[i] @ weight_ih[gate].T + bias_ih[gate]
            of_state(gate): h @ weight_hh[gate].T + bias_hh[gate]
            reset: sigmoid(of_input(0) + of_state(0))
            keep: sigmoid(of_input(1) + of_state(1))
            new: tanh(of_input(2) + reset * of_state(2))
          next: {h: new + keep * (h - new)}
          write: {"out[i]": next.h}
          last: {"final[b]": h}
    backward: derived
    reference: references.py:gru
