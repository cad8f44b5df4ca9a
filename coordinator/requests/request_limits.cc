#include "coordinator/requests/request_limits.h"

#include <algorithm>
#include <utility>

#include "absl/strings/escaping.h"
#include "base/status_macros.h"

namespace ringattn::coordinator {

absl::Status CheckRange(const std::string& field, int64_t value, int64_t low, int64_t high) {
  if (value >= low && value <= high) return absl::OkStatus();
  return Invalid(field, " is ", value, ", but must be from ", low, " to ", high);
}

absl::Status CheckSage(const v1::Sage& sage, const char* before, const char* after) {
  const int least = std::min({sage.q_block(), sage.k_block(), sage.v_block()});
  const bool any = sage.q_block() != 0 || sage.k_block() != 0 || sage.v_block() != 0;
  for (const auto& [tensor, block] :
       {std::pair("q", sage.q_block()), std::pair("k", sage.k_block()),
        std::pair("v", sage.v_block())}) {
    if (any && block == least && block <= 0) {
      return Invalid(before, tensor, after, " is ", block,
                     ", but the three blocks must all be above 0, or all be 0 for auto");
    }
  }
  return absl::OkStatus();
}

absl::Status CheckExecution(const v1::Execution& execution, int ranks) {
  if (execution.cp_size() < 0 || execution.cp_size() > ranks) {
    return Invalid("cp_size is ", execution.cp_size(), ", but must be from 1 to the service's ",
                   ranks, " ranks, or unset");
  }
  RETURN_IF_ERROR(CheckRange("strategy", execution.strategy(), 0, v1::Strategy_MAX));
  RETURN_IF_ERROR(CheckRange("priority", execution.priority(), 0, v1::Priority_MAX));
  RETURN_IF_ERROR(CheckSage(execution.sage(), "sage.", "_block"));
  return CheckRange("kernel", execution.kernel(), 0, v1::Kernel_MAX);
}

std::string Quoted(const std::string& text) {
  constexpr size_t kShown = 64;
  return absl::StrCat("'", absl::CHexEscape(text.substr(0, kShown)),
                      text.size() > kShown ? "...'" : "'");
}

}  // namespace ringattn::coordinator
