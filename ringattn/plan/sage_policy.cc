#include "ringattn/plan/sage_policy.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "kernels/capabilities.h"
#include "kernels/pages.h"

namespace ringattn::internal {

std::optional<std::string> SageObstacle(const AttentionSpec& spec, const Sage& sage,
                                        KernelKind kernel) {
  constexpr int kLargestHead = kernels::kLargestQuantizedHead;
  constexpr int kMostSequences = 1 << 20;  // Rows with their pages' gaps must fit in 32 bits.
  if (spec.dtype == DType::kF32) return "8-bit attention takes f16 or bf16, and not f32";
  if (const int size = std::max(spec.head_size, spec.v_head_size); size > kLargestHead) {
    return absl::StrCat("8-bit attention takes heads of up to ", kLargestHead, ", and not ", size);
  }
  if (spec.lengths.size() > kMostSequences) {
    return absl::StrCat("8-bit attention takes up to ", kMostSequences, " sequences, and not ",
                        spec.lengths.size());
  }
  if (sage != Sage{} && sage != Sage{64, 64, 256} && sage != Sage{64, 32, 32}) {
    return absl::StrCat("8-bit attention takes the blocks 64,64,256 and 64,32,32, and not ",
                        sage.q_block, ",", sage.k_block, ",", sage.v_block);
  }
  if (!kernels::CapabilitiesOf(kernel).takes_8_bits) {
    const auto able =
        std::ranges::find_if(kernels::KernelTable(), &kernels::KernelCapabilities::takes_8_bits);
    return absl::StrCat("8-bit attention needs the ", std::string(Name(able->kind)),
                        " kernel, and this job runs on ", std::string(Name(kernel)));
  }
  return std::nullopt;
}

}  // namespace ringattn::internal
