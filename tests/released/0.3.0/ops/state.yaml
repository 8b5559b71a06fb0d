# Ops that carry a state along a bag, or keep one between calls. ops.yaml includes this file.
format: 1

ops:
  jagged_linear_recurrence:
    doc: >-
      `h = a * h + x` along the rows of each bag, for each column by itself. Rows after the last bag
      are zeros.
    args:
      a: {type: Tensor, dtype: floating, shape: [N, D]}
      x: {type: Tensor, like: a}
      offsets: &bags {type: Tensor, dtype: index, shape: [B + 1], holds: offsets within N}
      initial:
        type: Tensor?
        like: a
        shape: [B, D]
        default: null
        doc: Each bag's `h` before its first row. By default, zeros.
    returns:
      out: {like: a, doc: "`h` after each row."}
      final: {like: a, shape: [B, D], doc: "`h` after each bag, which can be the next call's `initial`."}
    steps:
      - scan:
          for: [b in B, "i in segment(offsets, b)"]
          state: {h: "initial[b] if given(initial) else 0.0"}
          next: {h: "a[i] * h + x[i]"}
          write: {"out[i]": next.h}
          last: {"final[b]": h}
    backward: derived
    reference: state.py:jagged_linear_recurrence
    examples:
      - args:
          a: [[0.5], [0.5], [2.0]]
          x: [[4.0], [1.0], [1.0]]
          offsets: [0, 2, 2, 3]
          initial: [[0.0], [7.0], [10.0]]
        returns: {out: [[4.0], [3.0], [21.0]], final: [[3.0], [7.0], [21.0]]}

  jagged_cache_append:
    doc: >-
      Append each bag's rows to a slot of `cache`, in place, and add their number to that slot's
      length. If a slot has too little room or comes twice, the call raises and changes nothing.
    args:
      cache: {type: Tensor, dtype: floating, shape: [S, L, row...], mutable: true}
      lengths:
        type: Tensor
        dtype: index
        shape: [S]
        holds: at least 0
        mutable: true
        doc: How many rows of each slot are in use.
      values: {type: Tensor, like: cache, shape: [N, row...]}
      offsets: *bags
      slots:
        type: Tensor?
        dtype: index
        shape: [B]
        holds: index into cache
        default: null
        doc: The slot of each bag. By default, bag `b` goes to slot `b`.
    require:
      given(slots) or B == S: without slots, there must be a bag for each of the {S} slots, not {B}
    let:
      bag: segment(offsets, b)
      slot: slots[b] if given(slots) else b
    steps:
      - map:
          for: [b in B, i in bag]
          require:
            len(bag) <= L - lengths[slot]: >-
              slot {slot} holds {lengths[slot]} of {L} rows, and has no room for {len(bag)} more
          update: {"cache[slot, lengths[slot] + position(i)]": "values[i]"}
      - map: {for: b in B, update: {"lengths[slot]": "lengths[slot] + len(bag)"}}
    reference: state.py:jagged_cache_append
    examples:
      - args:
          cache: [[[1.0], [0.0], [0.0]], [[0.0], [0.0], [0.0]]]
          lengths: [1, 0]
          values: [[2.0], [3.0], [4.0]]
          offsets: [0, 1, 3]
          slots: [1, 0]
        returns: {cache: [[[1.0], [3.0], [4.0]], [[2.0], [0.0], [0.0]]], lengths: [3, 1]}
