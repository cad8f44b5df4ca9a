// What a worker keeps through all its epochs: its device and its model.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "encoder/encoder.h"
#include "kernels/device.h"
#include "ringattn/context_executor.h"
#include "ringattn/internal/cluster.pb.h"
#include "worker/device_thread.h"
#include "worker/options.h"
#include "worker/prefix_cache.h"
#include "worker/routes/data_port.h"

namespace ringattn::worker {

struct Rank {
  static absl::StatusOr<std::unique_ptr<Rank>> Open(const Options& options);

  internal::Hello Introduce() const;

  // For work that only copies between the host and a task's own tensors. On a CPU that takes no
  // turn on the device, where each piece would wait for a slice of every job that computes.
  absl::Status RunCopy(const std::function<absl::Status()>& work) {
    return device->info().kind == DeviceKind::kCpu ? work() : thread.Run(work);
  }

  Options options;
  DeviceThread thread;
  std::unique_ptr<kernels::Device> device;
  std::unique_ptr<DataPort> data_port;
  std::unique_ptr<encoder::Model> model;  // May be null.
  int failed_connections = 0;             // In a row, and with no peer to blame.
  // By id. Only for the device's thread.
  std::map<std::string, std::shared_ptr<internal::KeyStore>> contexts;
  PrefixCache prefixes;
};

}  // namespace ringattn::worker
