// Deals out a masked job's tokens and heads so that its ranks have equal work. Pure.
#pragma once

#include <memory>

#include "ringattn/plan/sharding.h"
#include "ringattn/plan/valid_spec.h"

namespace ringattn::internal {

// Shards of whole blocks, for a spec with a block mask. Every ring position gets nearly as many
// kept blocks as the mean, in as few runs as keep the steps of the ring even. If the mask's values
// come with the tensors, it is taken to keep every block.
std::shared_ptr<const Shards> DealTokens(const ValidSpec& spec, const Mesh& mesh);

// Sets the layout's head_order and head_starts, if a known mask would leave equal numbers of heads
// with unequal work.
void DealHeads(const ValidSpec& spec, Layout& layout);

}  // namespace ringattn::internal
