// multi_copy: runs that lie anywhere in some tensors, and end to end in others.
#pragma once

#include "include/call.h"
#include "include/ragged.h"

namespace jf {

// The packed tensors each take equally many of the runs, in order.
struct Runs {
  const i64* starts;   // the packed rows before each run, and then all
  const i64* items;    // which loose tensor each lies in; null if there is only one
  const i64* froms;    // its first row there
  const i64* lengths;  // if runs are repeated or cut: its rows there
  i64 count;
  i64 axis;  // the size that counts rows

  JF_INLINE i64 item(i64 run) const { return items ? items[run] : 0; }
  JF_INLINE i64 room(i64 run) const { return starts[run + 1] - starts[run]; }
  JF_INLINE i64 length(i64 run) const { return lengths ? min(lengths[run], room(run)) : room(run); }
};

// Valid to the end of the statement that has the braces.
inline TensorList listed(const std::initializer_list<Tensor>& tensors) {
  return {tensors.begin(), i64(tensors.size()), true};
}

// The sizes before the axis count bands, and every run is moved in each band.
struct Bands {
  i64 count = 0, row_bytes = 0;  // if no tensor has any elements
  DType dtype{};

  Bands(TensorList tensors, i64 axis) {
    for (i64 item = 0; item < tensors.size && count == 0; ++item) {
      const Tensor& tensor = tensors[item];
      if (tensor.numel() == 0) continue;
      dtype = tensor.dtype;
      count = axis ? product(tensor.sizes_from(0), 0, axis) : 1;
      row_bytes = axis ? tensor.merged(axis + 1).row_bytes() : tensor.row_bytes();
    }
  }
};

// One tensor. An absent one has no rows.
struct Side {
  char* data;
  i64 rows;   // in a band
  i64 first;  // the rows of the tensors before it
};

// With one more entry, whose `first` counts all rows.
inline const Side* sides_of(Call& call, TensorList tensors, i64 axis) {
  Side* const sides = call.host_array<Side>(tensors.size + 1);
  i64 first = 0;
  for (i64 item = 0; item < tensors.size; ++item) {
    const Tensor& tensor = tensors[item];
    sides[item] = {tensor.data, axis && tensor.present ? tensor.sizes[axis] : tensor.rows, first};
    first += sides[item].rows;
  }
  sides[tensors.size] = {nullptr, 0, first};
  return sides;
}

}  // namespace jf
