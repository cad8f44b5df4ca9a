// Where recent prefixes were computed. The ranks evict on their own, so each entry is only a hint.
#pragma once

#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "coordinator/scheduling/epoch.h"
#include "coordinator/scheduling/lease.h"
#include "ringattn/plan/sharding.h"

namespace ringattn::coordinator {

struct HeldPrefix {
  // False once one of its ranks has died or left.
  bool intact() const;

  std::string id;                      // As the ranks know it.
  std::shared_ptr<const Epoch> epoch;  // That it was computed in.
  std::vector<int> ranks;
  internal::Layout layout;
  int layers = 0;
};

// For any thread. A key stands for all that a prefix's K and V depend on, and for whose they are.
class Prefixes {
 public:
  struct Lookup {
    std::optional<HeldPrefix> held;
    Lease computing;  // Otherwise the caller computes it, and others wait while this lasts.
  };

  // Passes over a prefix that is not `usable`.
  absl::StatusOr<Lookup> Find(const std::string& key,
                              const std::function<bool(const HeldPrefix&)>& usable,
                              const CancelCheck& cancelled);

  // Whether it is held or on its way, as far as is known here.
  bool Expects(const std::string& key) const;

  // As Followers::taken_ranks.
  std::multiset<int> TakenRanks() const;

  void Remember(const std::string& key, HeldPrefix held);
  void Forget(const std::string& id);

 private:
  using Entry = std::pair<std::string, HeldPrefix>;

  mutable absl::Mutex mutex_;
  absl::CondVar computed_;
  std::list<Entry> entries_ ABSL_GUARDED_BY(mutex_);  // The latest to be used is last.
  std::set<std::string> computing_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ringattn::coordinator
