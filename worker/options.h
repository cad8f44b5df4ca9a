// A worker's flags, completed by what MPI knows.
#pragma once

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "encoder/encoder.h"
#include "kernels/device.h"
#include "ringattn/spec.h"

namespace ringattn::worker {

// An empty field is not used.
struct Credentials {
  std::string token;
  std::string authority;  // PEM, as are the next two. It turns TLS on.
  std::string certificate;
  std::string key;
};

struct Options {
  bool check_model = false;  // If set, only the model's options are.
  std::string coordinator;
  int rank = 0;
  std::string address;  // Empty: as the coordinator sees this host.
  int data_port = 0;    // 0: any free one.
  kernels::DeviceOptions device;
  TransportKind transport = TransportKind::kAuto;
  std::string model_folder;  // Empty if there is no model.
  std::string model_name;
  encoder::ModelOptions model;
  Credentials credentials;  // The paths of their files.
  std::string ready_file;   // Empty if there is none.
  absl::Duration coordinator_timeout = absl::Seconds(60);
  absl::Duration abort_timeout = absl::Seconds(60);
};

// Collective under MPI. Binds the process near its GPU.
absl::StatusOr<Options> ParseOptions(int argc, char** argv);

}  // namespace ringattn::worker
