#include "coordinator/cluster/warnings.h"

#include <algorithm>
#include <map>
#include <set>

#include "absl/strings/str_cat.h"

namespace ringattn::coordinator {

std::string ListRanks(std::vector<int> ranks) {
  std::ranges::sort(ranks);
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    absl::StrAppend(&text, first > 0 ? ", " : "", ranks[first]);
    if (last > first) absl::StrAppend(&text, "-", ranks[last]);
  }
  return text;
}

std::vector<RankWarning> SharedGpus(const v1::ServiceStatus& status) {
  std::map<std::string, int> users;
  for (const v1::Rank& rank : status.ranks()) ++users[rank.device_uuid()];
  std::vector<RankWarning> warnings;
  for (const v1::Rank& rank : status.ranks()) {
    if (rank.device_uuid().empty() || users[rank.device_uuid()] == 1) continue;
    warnings.push_back({rank.rank(), rank.host(),
                        absl::StrCat("the workers share one GPU, ", rank.device_uuid(),
                                     ". If the host has others, give each worker its own "
                                     "--local-rank or CUDA_VISIBLE_DEVICES.")});
  }
  return warnings;
}

std::vector<RankWarning> OddGpus(const v1::ServiceStatus& status) {
  std::map<std::string, int> counts;
  std::string usual;
  for (const v1::Rank& rank : status.ranks()) {
    if (++counts[rank.device_name()] > counts[usual]) usual = rank.device_name();
  }
  std::vector<RankWarning> warnings;
  for (const v1::Rank& rank : status.ranks()) {
    if (rank.device_name() == usual) continue;
    warnings.push_back({rank.rank(), rank.host(),
                        absl::StrCat("the GPU is ", rank.device_name(), ", but others are ", usual,
                                     ". A ring goes at its slowest GPU's pace, so use one kind.")});
  }
  return warnings;
}

std::vector<std::string> MergeWarnings(std::span<const RankWarning> warnings) {
  struct Places {
    std::vector<int> ranks;
    std::set<std::string> hosts;
  };
  std::map<std::string, Places> places;
  for (const RankWarning& warning : warnings) {
    places[warning.text].ranks.push_back(warning.rank);
    places[warning.text].hosts.insert(warning.host);
  }
  std::vector<std::string> sentences;
  for (const RankWarning& warning : warnings) {
    const auto first = places.extract(warning.text);
    if (first.empty()) continue;
    const std::string host = first.mapped().hosts.size() == 1 ? " (" + warning.host + ")" : "";
    sentences.push_back(
        absl::StrCat("On ", ListRanks(first.mapped().ranks), host, ", ", warning.text));
  }
  return sentences;
}

}  // namespace ringattn::coordinator
