# Each name here is one that C++, a system header or the generated code has a use for.
format: 1
namespace: taken_names
ops:
  scaled:
    args:
      team: {type: Tensor, dtype: float32, shape: [size, Vec]}
      worker: {type: Tensor, dtype: int64, shape: [Format + 1], holds: offsets within size}
      run: {type: SymInt}
      errno: {type: float}
    returns: {real: {like: team, shape: [Format, Vec]}}
    steps:
      - map:
          for: k in Format
          let:
            lanes: segment(worker, k)
            total: sum(sum(team[first]) for first in lanes)
            new: run + errno
          write:
            real[k]: sum(team[cursor] for cursor in lanes) * new + total
    backward: derived

  op_scaled_2_rows:
    args:
      step: {type: Tensor, dtype: float32, shape: [EOF, Values]}
      report_disorder: {type: Tensor, dtype: int64, shape: [compute]}
      hoist: {type: int}
    returns: {result: {like: step, shape: [compute, Values]}}
    steps:
      - segment_copy:
          for: context in compute
          from: report_disorder[context] % hoist
          length: 1
          in_order: true
          copy: {result: step}
    backward: derived
