// Turns a failed check into words.
#include "binding/messages.h"

#include <stdexcept>

#include "include/wording.h"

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

void raise(const char* const* messages, const Failure& failure) {
  std::string text;
  spell(messages[failure.site], failure.values, [&](char next) { text += next; });
  throw std::runtime_error(text);
}

}  // namespace jf
