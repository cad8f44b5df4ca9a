// One rank inside a user's process: what the C++ library and the Python binding both stand on.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "ringattn/executor.h"
#include "ringattn/plan/cost_model.h"
#include "ringattn/ring.h"

namespace ringattn::internal {

// A rank's part of one shape of job.
struct PreparedJob {
  std::unique_ptr<Executor> executor;
  Strategy strategy = Strategy::kRing;
  std::vector<TokenRange> queries;
  std::vector<TokenRange> keys;
  bool sage = false;
  std::string sage_obstacle;
};

class Rank {
 public:
  // Collective. `ranks` says who meets how, and `options` fills in its kind and its address. A GPU
  // is the calling thread's current one, and a CPU has `threads`, or with 0 its share of the cores.
  static absl::StatusOr<std::unique_ptr<Rank>> Connect(TransportOptions ranks,
                                                       const RingOptions& options, int threads = 0);

  // A rank with no peer and no transport.
  static absl::StatusOr<std::unique_ptr<Rank>> Alone(const RingOptions& options, int threads);

  kernels::Device& device() const { return *device_; }
  Transport& transport() const { return *transport_; }
  Group group() const;

  // Collective. Agrees on the rates by which Strategy::kAuto chooses. Until then it is the ring.
  absl::Status MeasureRates();

  // It does not communicate.
  absl::StatusOr<PreparedJob> Prepare(const AttentionSpec& spec, const AttentionOptions& options);

 private:
  absl::StatusOr<Layout> Place(const ValidSpec& spec, const AttentionOptions& options) const;
  bool Fits(const ValidSpec& spec, const Layout& layout, bool strided) const;

  std::unique_ptr<kernels::Device> device_;
  std::unique_ptr<Transport> transport_;
  std::vector<std::string> hosts_;          // By rank.
  KernelKind weakest_ = KernelKind::kAuto;  // Of all the ranks' best kernels.
  Hardware slowest_;
  int64_t least_budget_ = 0;
};

}  // namespace ringattn::internal
