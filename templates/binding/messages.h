#pragma once

#include <string>

#include "include/call.h"

namespace jf {

const char* name_of(DType dtype);

// "int32, int64 or float32"
std::string listing(const DType* begin, const DType* end);

}  // namespace jf
