// When each step's kernel and transfer ran, by the device's own clock.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/device.h"

namespace ringattn::internal {

enum class Track { kCompute, kTransfer };

// The step of the exchanges before and after the ring: between head groups, and of key summaries.
inline constexpr int kAllToAllStep = -1;
inline constexpr int kQuantisationStep = -2;

struct Interval {
  Track track = Track::kCompute;
  int step = 0;       // A transfer has the step whose kernel it runs beside.
  int chunk = 0;      // Of heads, for a kernel.
  int64_t bytes = 0;  // Received.
  double begin_ms = 0;
  double end_ms = 0;
};

class Timeline {
 public:
  // Reserves `capacity` intervals, so that recording allocates nothing. It drops any more.
  static absl::StatusOr<std::unique_ptr<Timeline>> Create(kernels::Device& device, int capacity);
  virtual ~Timeline() = default;

  // For the intervals that begin from now on.
  void set_step(int step) { step_ = step; }
  void set_chunk(int chunk) { chunk_ = chunk; }

  // Each marks the present end of a GPU's `stream`, or with null, of the device's queue.
  int Begin(Track track, int64_t bytes = 0, void* stream = nullptr);
  void End(int interval, void* stream = nullptr);

  // Once the device is idle. Times count from the first mark.
  absl::StatusOr<std::vector<Interval>> Read();

 protected:
  explicit Timeline(int capacity) : capacity_(capacity) { intervals_.reserve(capacity); }

 private:
  virtual absl::Status Mark(int index, void* stream) = 0;
  virtual absl::StatusOr<double> Milliseconds(int index) = 0;

  const int capacity_;
  int step_ = 0;
  int chunk_ = 0;
  std::vector<Interval> intervals_;
  absl::Status failure_;
};

// A Chrome trace, which Perfetto opens. Several ranks' traces join by their `traceEvents` lists.
std::string ToPerfettoJson(std::span<const Interval> intervals, int rank);

// Names a stretch of host code for Nsight, in a build with CUDA.
class NvtxRange {
 public:
  explicit NvtxRange(const char* name);
  NvtxRange(const NvtxRange&) = delete;
  NvtxRange& operator=(const NvtxRange&) = delete;
  ~NvtxRange();
};

}  // namespace ringattn::internal
