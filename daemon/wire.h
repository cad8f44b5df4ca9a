// Conversions between the library's types and the protos. Enums must already be valid.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "ringattn/internal/cluster.pb.h"
#include "ringattn/plan/cost_model.h"
#include "ringattn/plan/sharding.h"
#include "ringattn/spec.h"

namespace ringattn::daemon {

// Tensors travel in pieces of about this size.
inline constexpr int64_t kChunkBytes = int64_t{1} << 20;

// The largest message that a daemon takes.
inline constexpr int kMaxMessageBytes = 128 << 20;

inline DType FromProto(v1::DType dtype) { return static_cast<DType>(dtype - 1); }
inline v1::DType ToProto(DType dtype) {
  return static_cast<v1::DType>(static_cast<int>(dtype) + 1);
}
inline KernelKind FromProto(v1::Kernel kernel) { return static_cast<KernelKind>(kernel); }
inline v1::Kernel ToProto(KernelKind kernel) { return static_cast<v1::Kernel>(kernel); }
inline Strategy FromProto(v1::Strategy strategy) { return static_cast<Strategy>(strategy); }

Sage FromProto(const v1::Sage& sage);
v1::Sage ToProto(const Sage& sage);

absl::Status FromProto(const internal::Failure& failure);
internal::Failure ToProto(const absl::Status& status);

// A bias's values do not travel with the spec: they arrive as zeros.
AttentionSpec FromProto(const internal::Attention& attention, DType bias_dtype);
internal::Attention ToProto(const AttentionSpec& spec);

// Without `ranks_per_node`.
internal::Hardware FromProto(const internal::Rates& rates);
internal::Rates ToProto(const internal::Hardware& hardware);

internal::Layout LayoutOf(const internal::Task& task);
void SetLayout(const internal::Layout& layout, internal::Task& task);

}  // namespace ringattn::daemon
