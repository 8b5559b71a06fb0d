// All that a tiled step's kernel needs, besides the vectors of cpu/simd/targets.h.
#pragma once

#include "cpu/products/group.h"
#include "cpu/products/scattered.h"

// These headers have no target, and clang refuses to force a lambda that has one into them. It
// inlines such a lambda all the same, once they are inside the kernel.
#ifdef __clang__
#undef JF_LAMBDA
#define JF_LAMBDA
#endif
