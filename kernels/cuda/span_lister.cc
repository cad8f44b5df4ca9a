#include "kernels/cuda/span_lister.h"

#include <algorithm>
#include <limits>

#include "absl/strings/str_cat.h"
#include "kernels/cuda/runtime.h"
#include "kernels/cuda/span_lists.h"

namespace ringattn::kernels::cuda {

absl::StatusOr<SpanLister> SpanLister::Create(Device& device, const AttentionProblem& problem,
                                              const TileSchedule& schedule) {
  SpanLister lister;
  if (problem.block_mask.size == 0) return lister;
  lister.mask_heads_ = problem.block_mask.heads == 1 ? 1 : problem.heads;
  std::vector<uint32_t> starts;
  int64_t most_tiles = 0;
  int64_t most_entries = 0;
  for (size_t step = 0; step + 1 < schedule.step_starts.size(); ++step) {
    const int32_t first = schedule.step_starts[step];
    int64_t entries = 0;
    for (int32_t i = first; i < schedule.step_starts[step + 1]; ++i) {
      starts.push_back(static_cast<uint32_t>(entries));
      entries += schedule.tiles[i].span_count;
    }
    lister.steps_.push_back({first, static_cast<uint32_t>(entries)});
    most_tiles = std::max<int64_t>(most_tiles, schedule.step_starts[step + 1] - first);
    most_entries = std::max(most_entries, entries * lister.mask_heads_);
  }
  constexpr int64_t kMostEntries = std::numeric_limits<uint32_t>::max();
  constexpr int64_t kMostSpans = int64_t{1} << KeptSpan::kIndexBits;
  if (most_entries > kMostEntries || std::ssize(schedule.spans) > kMostSpans) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "block_mask gives a rank ", most_entries, " blocks in one step, and ",
        schedule.spans.size(), " runs of keys in all, but it can list at most ", kMostEntries,
        " and ", kMostSpans, ". Use more ranks, or one mask for all heads"));
  }
  const auto workspace = [&](int64_t count, size_t size) {
    return device.AllocateWorkspace(std::max<int64_t>(count, 1) * static_cast<int64_t>(size));
  };
  ASSIGN_OR_RETURN(lister.starts_, device.AllocateFrom<uint32_t>(starts));
  ASSIGN_OR_RETURN(lister.counts_, workspace(most_tiles * lister.mask_heads_, sizeof(uint32_t)));
  ASSIGN_OR_RETURN(lister.items_, workspace(most_tiles * problem.heads, sizeof(KeptItem)));
  ASSIGN_OR_RETURN(lister.spans_, workspace(most_entries, sizeof(KeptSpan)));
  return lister;
}

absl::Status SpanLister::List(Device& device, int step, const StepArguments& arguments) const {
  if (steps_.empty()) return absl::OkStatus();
  const SpanLists lists = {.mask_heads = mask_heads_,
                           .entries_per_head = steps_[step].entries,
                           .starts = starts_.data<uint32_t>() + steps_[step].first_tile,
                           .counts = counts_.data<uint32_t>(),
                           .spans = spans_.data<KeptSpan>(),
                           .items = items_.data<KeptItem>()};
  return ToStatus(WriteSpanLists(arguments, lists, Activate(device)), "listing the kept blocks");
}

void SpanLister::Attach(StepArguments& arguments) const {
  arguments.kept_items = items_.data<KeptItem>();
  arguments.kept_spans = spans_.data<KeptSpan>();
}

}  // namespace ringattn::kernels::cuda
