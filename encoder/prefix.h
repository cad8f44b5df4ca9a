// One rank's part of a shared prefix: the K and V of its tokens, for each layer.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "encoder/network.h"
#include "ringattn/plan/problem.h"

namespace ringattn::encoder {

// One pass fills it, and any number may then follow it. A layer with a window keeps only the tokens
// that can still be seen.
class Prefix {
 public:
  // Allocates the first `layers` for a rank's `shard` of so many `tokens`.
  absl::Status Reserve(const Network& network, std::span<const TokenRange> shard, int64_t tokens,
                       int layers);

  // Queues a copy from the shard's rows.
  absl::Status Keep(int layer, ConstRows k, ConstRows v);

  int layers() const { return static_cast<int>(layers_.size()); }

  // The tokens that it has for one of Architecture::kinds, and a layer's K and V of those.
  std::span<const TokenRange> kept(int kind) const { return kinds_[kind].kept; }
  kernels::Operands Read(int layer) const;

  // How many of the tokens, on all the ranks, take no position (Architecture::padding_id).
  int64_t padding = 0;

 private:
  struct Kind {
    internal::ValidSpec spec;
    internal::HeadFormat format;
    std::vector<TokenRange> kept;
  };
  struct Layer {
    int kind = 0;
    int64_t k = 0;  // Offsets in the memory.
    int64_t v = 0;
  };

  kernels::Device* device_ = nullptr;
  int64_t rows_ = 0;  // Of the shard.
  std::vector<Kind> kinds_;
  std::vector<Layer> layers_;
  kernels::Buffer memory_;
};

}  // namespace ringattn::encoder
