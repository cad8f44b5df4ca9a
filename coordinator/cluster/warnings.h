// The warnings of `status`, from what the ranks say of themselves. Pure.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "ringattn/v1/ringattn.pb.h"

namespace ringattn::coordinator {

// As in "rank 3", or "ranks 0-7, 9".
std::string ListRanks(std::vector<int> ranks);

struct RankWarning {
  int rank = 0;
  std::string host;
  std::string text;  // It completes a sentence that begins "On rank 3, ".
};

// The ranks whose GPU another uses too, and those whose kind of GPU is not the commonest.
std::vector<RankWarning> SharedGpus(const v1::ServiceStatus& status);
std::vector<RankWarning> OddGpus(const v1::ServiceStatus& status);

// One sentence for each distinct text, with all the ranks that it is true of.
std::vector<std::string> MergeWarnings(std::span<const RankWarning> warnings);

}  // namespace ringattn::coordinator
