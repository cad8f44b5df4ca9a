#include "coordinator/cluster/roster.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "coordinator/requests/request_limits.h"
#include "google/protobuf/util/message_differencer.h"

namespace ringattn::coordinator {
namespace {

using Model = std::shared_ptr<const internal::ServedModel>;

// A trial ends a working epoch. So the first waits this many times as long as the failed attempt
// took, and each failure doubles the wait, up to a limit.
constexpr int kWaitPerAttempt = 4;
constexpr int kMostDoublings = 5;
constexpr absl::Duration kShortestWait = absl::Seconds(5);

// Workspace figures may differ between devices, and between hosts a folder's name, with the
// revision that its path tells.
bool SameModel(const v1::Model& a, v1::Model b) {
  b.set_name(a.name());
  b.set_revision(a.revision());
  return google::protobuf::util::MessageDifferencer::Equals(a, b);
}

std::string NameOf(const Model& model) {
  if (model == nullptr) return "no model";
  return absl::StrCat(Quoted(model->description().name()), " with the fingerprint ",
                      model->description().fingerprint());
}

}  // namespace

void Roster::Add(const internal::Hello& hello) {
  Model model;
  if (hello.has_model()) {
    std::vector<Model> known;
    if (!entries_.empty()) known.push_back(model_);
    for (const auto& [rank, entry] : entries_) known.push_back(entry.model);
    const auto same = std::ranges::find_if(known, [&](const Model& other) {
      return other != nullptr && SameModel(other->description(), hello.model().description());
    });
    model = same != known.end() ? *same : std::make_shared<internal::ServedModel>(hello.model());
  }
  if (entries_.empty()) model_ = model;
  entries_[hello.rank().rank()] = {.host = hello.rank().host(), .model = model};
}

bool Roster::Admits(int rank) const {
  const Entry& entry = entries_.at(rank);
  return entry.model == model_ && (entry.fault.empty() || entry.on_trial);
}

bool Roster::ChooseModel() {
  std::map<Model, int> holders;
  for (const auto& [rank, entry] : entries_) ++holders[entry.model];
  Model best = model_;
  for (const auto& [rank, entry] : entries_) {
    if (holders[entry.model] > holders[best]) best = entry.model;
  }
  if (was_up_ && holders[model_] > 0 && 2 * holders[best] <= expected_ranks_) return false;
  return std::exchange(model_, best) != best;
}

void Roster::KeepOut(int rank, const std::string& reason, absl::Duration took, absl::Time now) {
  Entry& entry = entries_.at(rank);
  const int doublings = std::min(entry.failures++, kMostDoublings);
  entry.retry_at = now + std::max(kWaitPerAttempt * took, kShortestWait) * (1 << doublings);
  entry.fault = reason;
  entry.on_trial = false;
}

void Roster::StartTrial(bool up, absl::Time now) {
  const Entry* next = nullptr;
  std::vector<std::string> serving_hosts;
  for (const auto& [rank, entry] : entries_) {
    if (Admits(rank)) {
      serving_hosts.push_back(entry.host);
    } else if (entry.model == model_ && (next == nullptr || entry.retry_at < next->retry_at)) {
      next = &entry;
    }
  }
  if (next == nullptr) return;
  if (!serving_hosts.empty() && !(up && now >= std::max(next->retry_at, next_trial_at_))) return;
  // A host that is out as a whole comes back as one. Otherwise the fault may be a single rank's.
  const bool whole_host = std::ranges::count(serving_hosts, next->host) == 0;
  for (auto& [rank, entry] : entries_) {
    if (entry.model != model_) continue;
    if (&entry == next || (whole_host && entry.host == next->host)) entry.on_trial = true;
  }
  next_trial_at_ = absl::InfiniteFuture();
}

void Roster::Connected(const std::vector<int>& members, absl::Time now) {
  for (const int rank : members) {
    Entry& entry = entries_.at(rank);
    entry = {.host = entry.host, .model = entry.model};
  }
  was_up_ = true;
  next_trial_at_ = now + kShortestWait;
}

std::vector<RankWarning> Roster::Warnings() const {
  std::vector<RankWarning> warnings;
  for (const auto& [rank, entry] : entries_) {
    if (Serves(rank)) continue;
    const std::string why =
        entry.model != model_
            ? absl::StrCat("it has ", NameOf(entry.model), ", and the service has ", NameOf(model_),
                           ". Give every worker the same files, --dtype and --max-tokens. A new "
                           "model is served once more than half of the ranks have it.")
            : absl::StrCat(entry.fault,
                           ". It will be tried again. Open all ports between the hosts, or name "
                           "their network with --address and NCCL_SOCKET_IFNAME.");
    warnings.push_back({rank, entry.host, "the worker is kept out, because " + why});
  }
  return warnings;
}

}  // namespace ringattn::coordinator
