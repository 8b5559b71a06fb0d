format: 1
namespace: recent

ops:
  last_k:
    doc: Keep the last `k` ids of each bag.
    reference: references.py:last_k
    args:
      lengths: {type: Tensor, dtype: [int32, int64], shape: [B], holds: lengths summing to N}
      ids: {type: Tensor, dtype: [int32, int64], shape: [N]}
      k: {type: SymInt, holds: at least 0}
    returns:
      new_lengths: {like: lengths}
      new_ids: {like: ids, shape: [M]}
    let:
      kept: min(lengths[b], k)
    steps:
      - segment_copy:
          for: b in B
          from: start(lengths, b + 1) - kept
          length: kept
          lengths_into: new_lengths
          total: {name: M}
          copy: {new_ids: ids}
    examples:
      - args: {lengths: [3, 0, 1], ids: [10, 11, 12, 30], k: 2}
        returns: {new_lengths: [2, 0, 1], new_ids: [11, 12, 30]}
