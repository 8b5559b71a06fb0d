format: 1
namespace: filters

ops:
  drop_ids:
    doc: Drop the ids that are outside a table, and those whose entry in it is true.
    reference: references.py:drop_ids
    args:
      lengths: {type: Tensor, dtype: [int32, int64], shape: [B], holds: lengths summing to N}
      ids: {type: Tensor, dtype: [int32, int64], shape: [N]}
      blocked: {type: Tensor, dtype: bool, shape: [V]}
    returns:
      new_lengths: {like: lengths}
      new_ids: {like: ids, shape: [M]}
    steps:
      - map:
          for: i in N
          write: {keep: "0 <= ids[i] < V and not blocked[ids[i]]"}
      - segment_reduce:
          for: [b in B, "i in N, lengths[b] at a time"]
          sum: {kept: "keep[i]"}
          write: {new_lengths: kept}
      - segment_copy:
          for: i in N
          from: i
          length: 1 if keep[i] else 0
          total: {name: M}
          copy: {new_ids: ids}
    examples:
      - args: {lengths: [3, 2], ids: [0, 1, 2, -1, 2], blocked: [false, true, false]}
        returns: {new_lengths: [2, 1], new_ids: [0, 2, 2]}
