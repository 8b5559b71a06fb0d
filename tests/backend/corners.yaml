# Small ops at the corners of the language, where a generator is likeliest to go wrong.
format: 1
namespace: corners
ops:
  count_by_parity:
    doc: Counts go to a tensor that is narrower than those of the usual lengths.
    args:
      lengths: {type: Tensor, dtype: [uint8, int16, int64], shape: [B], holds: lengths summing to N}
      keys: {type: Tensor, dtype: int64, shape: [N]}
    returns: {counts: {like: lengths, shape: [2 * B]}, grouped: {like: keys}}
    steps:
      - partition:
          for: [bag in B, "k in N, lengths[bag] at a time"]
          bucket: keys[k] % 2
          buckets: 2
          counts_into: counts
          copy: {grouped: keys}

  rebased_rows:
    doc: Each load from an optional list is the same in a whole group, so it invites hoisting.
    args:
      sources: &sources {type: "Tensor[]", each: s in S, dtype: float64, shape: ["R[s]", ...]}
      rows: &rows {type: "Tensor[]", each: s in S, dtype: int64, shape: ["K[s]"], holds: at least 0}
      bases: {type: "int[]?", shape: [S], default: null}
      more: {type: "Tensor[]?", each: s in S, dtype: int64, shape: [1], default: null}
    returns: {taken: &taken {each: s in S, like: "sources[s]", shape: ["K[s]", ...]}}
    let:
      base: (bases[s] if given(bases) else 0) + (more[s][0] if given(more) else 0)
    steps:
      - row_gather:
          {for: &picks [s in S, "k in K[s]"], from: "sources[s][rows[s][k] + base]", into: "taken[s][k]"}

  stacked_rows:
    doc: Rows of a list's items go into one tensor.
    args:
      sources: {type: "Tensor[]", each: s in S, dtype: floating, shape: ["R[s]", "D[s]"]}
      rows: *rows
    returns: {taken: {parts: s in S, like: sources, shape: ["K[s]", "D[s]"]}}
    steps:
      - row_gather: {for: *picks, from: "sources[s][rows[s][k]]", into: "taken[s][k]"}

  step_of:
    doc: The table may be empty.
    args:
      steps: {type: Tensor, dtype: int64, shape: [S], holds: ascending}
      keys: {type: Tensor, dtype: int64, shape: [K], holds: at least 0}
    returns: {found: {like: keys}}
    steps:
      - map: {for: k in K, write: {found: "search(steps, keys[k])"}}

  bag_moments:
    doc: Its backward knows nothing of `second`, nor of `weights`.
    args:
      lengths: &lengths {type: Tensor, dtype: int64, shape: [B], holds: lengths summing to N}
      x: &numbers {type: Tensor, dtype: float64, shape: [N]}
      weights: *numbers
    returns: {first: {like: x, shape: [B]}, second: {like: x, shape: [B]}}
    steps:
      - segment_reduce:
          for: &bags [bag in B, "k in N, lengths[bag] at a time"]
          sum: {linear: "weights[k] * x[k]", square: "x[k] * x[k]"}
          write: {first: linear, second: square}
    backward: {x: "_first_moment_backward(grad.first, ...)"}

  _first_moment_backward:
    args: {upstream: {type: Tensor, dtype: float64, shape: [B]}, lengths: *lengths, weights: *numbers}
    returns: {slopes: {like: weights}}
    steps:
      - segment_map: {for: *bags, write: {slopes: "weights[k] * upstream[bag]"}}

  staggered_rows:
    doc: An item's number decides its rows, so its backward needs the whole list.
    args: {sources: *sources, rows: *rows}
    returns: {taken: *taken}
    steps:
      - row_gather: {for: *picks, from: "sources[s][(rows[s][k] + s) % R[s]]", into: "taken[s][k]"}
    backward: {sources: "_staggered_backward(grad.taken, rows, R)"}

  _staggered_backward:
    args:
      upstream: {type: "Tensor[]", each: s in S, dtype: float64, shape: ["K[s]", ...]}
      rows: *rows
      R: &heights {type: "SymInt[]", shape: [S], holds: at least 0}
    returns: {sums: &sums {each: s in S, like: "upstream[s]", shape: ["R[s]", ...]}}
    steps:
      - row_scatter_add:
          {for: *picks, from: "upstream[s][k]", into: "sums[s][(rows[s][k] + s) % R[s]]"}

  tabled_rows:
    doc: One tensor has a row for each item, so its backward needs the whole list too.
    args:
      sources: *sources
      rows: &table {type: Tensor, dtype: int64, shape: [S, K], holds: at least 0}
    returns: {taken: {each: s in S, like: "sources[s]", shape: [K, ...]}}
    steps:
      - row_gather: {for: [s in S, k in K], from: "sources[s][rows[s, k] % R[s]]", into: "taken[s][k]"}
    backward: {sources: "_tabled_backward(grad.taken, rows, R)"}

  _tabled_backward:
    args:
      upstream: {type: "Tensor[]", each: s in S, dtype: float64, shape: [K, ...]}
      rows: *table
      R: *heights
    returns: {sums: *sums}
    steps:
      - row_scatter_add:
          {for: [s in S, k in K], from: "upstream[s][k]", into: "sums[s][rows[s, k] % R[s]]"}

  triple_product:
    doc: Three formulas pick from one call.
    args: {x: *numbers, y: *numbers, z: *numbers}
    returns: {product: {like: x}}
    steps:
      - map: {for: k in N, write: {product: "x[k] * y[k] * z[k]"}}
    backward:
      x: _triple_backward(grad.product, ...).of_x
      y: _triple_backward(grad.product, ...).of_y
      z: _triple_backward(grad.product, ...).of_z

  _triple_backward:
    args: {up: *numbers, x: *numbers, y: *numbers, z: *numbers}
    returns: {of_x: {like: x}, of_y: {like: x}, of_z: {like: x}}
    steps:
      - map:
          for: k in N
          write: {of_x: "up[k] * y[k] * z[k]", of_y: "up[k] * x[k] * z[k]", of_z: "up[k] * x[k] * y[k]"}

  ends_of_halves:
    doc: A result is like a temporary, which a fake function never makes.
    args: {sizes: {type: Tensor, dtype: int64, shape: [B]}}
    returns: {ends: {like: halves, shape: [B + 1]}}
    steps:
      - map: {for: bag in B, write: {halves: "sizes[bag] % 100 // 2"}}
      - cumulative_sum: {of: halves, sums: before, into: ends}

  rows_on_request:
    doc: The only result may be absent.
    args:
      source: {type: Tensor, dtype: float32, shape: [R, ...]}
      rows: {type: Tensor, dtype: int64, shape: [K], holds: index into source}
      wanted: {type: bool}
    returns: {taken: {like: source, shape: [K, ...], when: wanted}}
    steps:
      - row_gather: {for: k in K, from: "source[rows[k]]", into: "taken[k]"}

  copy_of_skipped:
    doc: A temporary is moved although its step may have been skipped.
    args: &flagged {keys: {type: Tensor, dtype: int64, shape: [K]}, run: {type: bool}}
    returns: {copied: {like: digits, shape: [K]}}
    steps:
      - scatter: {when: run, for: k in K, at: k, write: {digits: "keys[k] % 10"}}
      - row_gather: {for: k in K, from: "digits[k]", into: "copied[k]"}

  digits_or_ones:
    doc: A temporary is read only if its step has run.
    args: *flagged
    returns: {found: {like: keys}}
    steps:
      - map: {when: run, for: k in K, write: {digits: "keys[k] % 10"}}
      - map: {for: k in K, write: {found: "digits[k] if run else 1"}}

  doubled_in_segments:
    doc: Nothing bounds the offsets, so an empty segment may lie past the rows that get zeros.
    args:
      offsets: {type: Tensor, dtype: int64, shape: [B + 1], holds: ascending}
      x: {type: Tensor, dtype: float64, shape: [M]}
    returns: {y: {like: x}}
    steps:
      - map: {for: [b in B, "i in segment(offsets, b)"], write: {"y[i]": "x[i] * 2"}}
