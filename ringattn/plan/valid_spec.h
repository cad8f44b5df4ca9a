// A spec that has passed validation, with its defaults filled in.
#pragma once

#include "absl/status/statusor.h"
#include "kernels/block_attention.h"
#include "ringattn/spec.h"

namespace ringattn::internal {

class ValidSpec {
 public:
  static absl::StatusOr<ValidSpec> From(AttentionSpec spec);

  // `kv_heads`, `v_head_size` and `kv_lengths` are always set.
  const AttentionSpec& operator*() const { return spec_; }
  const AttentionSpec* operator->() const { return &spec_; }

  // The causal flag and the window, as one.
  kernels::Mask mask() const;

 private:
  explicit ValidSpec(AttentionSpec spec) : spec_(std::move(spec)) {}

  AttentionSpec spec_;
};

// The offset beyond which the bucketed bias of `spec` is constant, or meets no key.
int BiasRadius(const AttentionSpec& spec);

}  // namespace ringattn::internal
