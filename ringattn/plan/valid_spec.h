// A spec that has passed validation, with its defaults filled in.
#pragma once

#include <memory>
#include <utility>

#include "absl/status/statusor.h"
#include "kernels/block_attention.h"
#include "ringattn/spec.h"

namespace ringattn::internal {

class KeptBlocks;

class ValidSpec {
 public:
  static absl::StatusOr<ValidSpec> From(AttentionSpec spec);

  // For a block mask whose values are at hand as bits. `kept` is null, or was made
  // for a spec with the same lengths and masks.
  static absl::StatusOr<ValidSpec> From(AttentionSpec spec, std::shared_ptr<const KeptBlocks> kept);

  // `kv_heads`, `v_head_size` and `kv_lengths` are always set.
  const AttentionSpec& operator*() const { return spec_; }
  const AttentionSpec* operator->() const { return &spec_; }

  // The causal flag and the window, as one.
  kernels::Mask mask() const;

  // The values of the block mask. Null if there is none, or if they come with the tensors.
  const std::shared_ptr<const KeptBlocks>& kept_blocks() const { return kept_blocks_; }

 private:
  explicit ValidSpec(AttentionSpec spec) : spec_(std::move(spec)) {}

  AttentionSpec spec_;
  std::shared_ptr<const KeptBlocks> kept_blocks_;
};

// The offset beyond which the bucketed bias of `spec` is constant, or meets no key.
int BiasRadius(const AttentionSpec& spec);

}  // namespace ringattn::internal
