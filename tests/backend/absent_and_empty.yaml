# Kernels whose lists, tables, temporaries or results may be absent, empty or narrow.
format: 1
namespace: absent_and_empty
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
      sources: {type: "Tensor[]", each: s in S, dtype: float64, shape: ["R[s]", ...]}
      rows: &rows {type: "Tensor[]", each: s in S, dtype: int64, shape: ["K[s]"], holds: at least 0}
      bases: {type: "int[]?", shape: [S], default: null}
      more: {type: "Tensor[]?", each: s in S, dtype: int64, shape: [1], default: null}
    returns: {taken: {each: s in S, like: "sources[s]", shape: ["K[s]", ...]}}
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
