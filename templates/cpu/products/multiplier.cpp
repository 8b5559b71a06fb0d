#include "cpu/lean.h"

#include "cpu/products/multiplier.h"

#define JF_KERNEL_FILE "cpu/products/vector_code.h"
#include "cpu/simd/targets.h"
