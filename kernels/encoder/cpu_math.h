// The encoder's element-wise arithmetic in fp32, for the best vector instructions of this host.
#pragma once

#include <cstdint>

#include "kernels/encoder/ops.h"

namespace ringattn::kernels::encoder_math {

void Activate(Activation activation, float* values, int64_t count);

// row = norm(row) * weight
void Normalize(NormKind kind, float* row, int64_t width, const float* weight, float epsilon);

// out = in * transpose(weight). Each value is summed in an order that `depth` alone decides.
void MultiplyRows(const float* in, const float* weight, int64_t rows, int64_t columns,
                  int64_t depth, float* out);

// to += from
void Add(float* to, const float* from, int64_t count);

}  // namespace ringattn::kernels::encoder_math
