// Fills in a failed check's message, on the host or in a kernel.
#pragma once

#include "include/base.h"

namespace jf {

template <class Put>
JF_INLINE void spell_number(u64 bits, bool is_signed, Put put) {
  if (is_signed && i64(bits) < 0) put('-'), bits = 0 - bits;
  u64 unit = 1;
  while (bits / 10 >= unit) unit *= 10;
  for (; unit; unit /= 10) put(char('0' + bits / unit % 10));
}

// Calls `put` with each character. A message has {0} for a value, {0u} for an unsigned one, and
// doubled braces for plain ones.
template <class Value, class Put>
JF_INLINE void spell(const char* message, const Value* values, Put put) {
  for (const char* at = message; *at; ++at) {
    if (at[0] == '{' && at[1] != '{') {
      spell_number(values[at[1] - '0'], at[2] != 'u', put);
      while (*at != '}') ++at;
    } else {
      put(*at);
      at += *at == '{' || *at == '}';
    }
  }
}

}  // namespace jf
