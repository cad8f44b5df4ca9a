#include "daemon/wire_mask.h"

#include <utility>

#include "ringattn/plan/kept_blocks.h"

namespace ringattn::daemon {

void AddBlockMask(const internal::ValidSpec& spec, internal::Attention& attention) {
  if (!spec.kept_blocks()) return;
  const BlockMask& shape = *spec->block_mask;
  v1::BlockMask& mask = *attention.mutable_block_mask();
  mask.set_block_size(shape.block_size);
  for (const int64_t size : {int64_t{shape.heads}, shape.query_blocks, shape.key_blocks})
    mask.add_shape(size);
  mask.mutable_bits()->assign(spec.kept_blocks()->bits());
}

absl::StatusOr<internal::ValidSpec> WithBlockMask(AttentionSpec spec,
                                                  const internal::Attention& attention) {
  if (!attention.has_block_mask()) return internal::ValidSpec::From(std::move(spec));
  const v1::BlockMask& mask = attention.block_mask();
  if (mask.shape_size() != 3) return absl::InternalError("a task's block mask has no shape");
  spec.block_mask = {mask.block_size(), static_cast<int>(mask.shape(0)), mask.shape(1),
                     mask.shape(2)};
  return internal::WithKeptBlocks(std::move(spec), mask.bits());
}

}  // namespace ringattn::daemon
