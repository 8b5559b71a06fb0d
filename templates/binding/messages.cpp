// Turns a failed check into words.
#include "binding/messages.h"

#include <stdexcept>

namespace jf {

const char* name_of(DType dtype) {
#define JF_NAME(enumerator, name, bytes) #name,
  static const char* const kNames[] = {JF_DTYPES(JF_NAME)};
#undef JF_NAME
  return kNames[int(dtype)];
}

std::string listing(const DType* begin, const DType* end) {
  std::string text;
  for (const DType* at = begin; at != end; ++at) {
    text += at == begin ? "" : at + 1 == end ? " or " : ", ";
    text += name_of(*at);
  }
  return text;
}

// A message has {0} for a value, {0u} for an unsigned one, and doubled braces for plain ones.
void raise(const char* const* messages, const Failure& failure) {
  std::string text;
  for (const char* at = messages[failure.site]; *at; ++at) {
    if (at[0] == '{' && at[1] != '{') {
      const i64 value = failure.values[at[1] - '0'];
      text += at[2] == 'u' ? std::to_string(u64(value)) : std::to_string(value);
      at = strchr(at, '}');
    } else {
      text += *at;
      at += *at == '{' || *at == '}';
    }
  }
  throw std::runtime_error(text);
}

}  // namespace jf
