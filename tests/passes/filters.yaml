# Copies that run on marks, and the counts that read those.
format: 1
namespace: marked

ops:
  count_first:
    args: &args
      lengths: {type: Tensor, dtype: [int32, int64], shape: [B], holds: lengths summing to N}
      keep: {type: Tensor, dtype: bool, shape: [N]}
      rows: {type: Tensor, dtype: any, shape: [N, ...]}
    returns: &returns
      counts: {like: lengths}
      kept: {like: rows, shape: [M, ...]}
    steps:
      - segment_reduce:
          for: [b in B, "i in N, lengths[b] at a time"]
          sum: {count: "keep[i]"}
          write: {counts: count}
      - segment_copy: &copy
          for: i in N
          from: i
          length: 1 if keep[i] else 0
          total: {name: M}
          copy: {kept: rows}

  count_last:
    args: *args
    returns: *returns
    steps:
      - segment_copy: *copy
      - map: {for: b in B, write: {counts: "sum(keep[i] for i in segment(lengths, b))"}}

  # Its test can fail, its source may be too short, and its caller may give the size.
  checked:
    args:
      ids: {type: Tensor, dtype: int64, shape: [N]}
      keep: {type: Tensor, dtype: bool, shape: [V]}
      rows: {type: Tensor, dtype: floating, shape: [R, D]}
      more: {type: "Tensor?", dtype: any, shape: [N]}
      size: {type: "SymInt?"}
    returns:
      kept: {like: rows, shape: [M, D]}
      others: {like: more, shape: [M], when: given(more)}
      flags: {dtype: int32, shape: [N]}
    steps:
      - segment_copy:
          for: i in N
          from: i
          length: 1 if keep[ids[i]] else 0
          lengths_into: flags
          total: {name: M, given: size}
          copy: {kept: rows, others: more}
    backward: derived
