// A limit that clients share, such as that on calls.
//
// One client may use all of it while no other wants any. Once it is full, a client that has little
// pushes out the newest calls of the one that has most.
#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <string>
#include <utility>

#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "coordinator/scheduling/lease.h"
#include "coordinator/scheduling/requester.h"

namespace ringattn::coordinator {

// For any thread. It outlives its leases.
class Quota {
 public:
  // `flag` names the limit to the calls that are pushed out.
  Quota(int64_t limit, std::string flag) : limit_(limit), flag_(std::move(flag)) {}

  // Null if there is no room. One call alone always has room. A call that has sent nothing for
  // kPatience is pushed out by any other client.
  Lease Take(const std::shared_ptr<Requester>& requester, int64_t amount, absl::Time now);

  // Null unless more than half of the limit is free. It is no client's, and is never pushed out.
  Lease TakeIfSpare(int64_t amount);

  // With what is still held by calls that have been pushed out.
  int64_t used() const;

 private:
  struct Holder {
    std::shared_ptr<Requester> requester;
    int64_t amount = 0;
    bool evicted = false;
  };

  bool MakeRoom(size_t client, int64_t amount, absl::Time now)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Uncount(const Holder& holder) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const int64_t limit_;
  const std::string flag_;
  mutable absl::Mutex mutex_;
  std::list<Holder> holders_ ABSL_GUARDED_BY(mutex_);  // Newest first.
  std::map<size_t, int64_t> by_client_ ABSL_GUARDED_BY(mutex_);
  int64_t used_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t leaving_ ABSL_GUARDED_BY(mutex_) = 0;  // Of `used_`.
};

}  // namespace ringattn::coordinator
