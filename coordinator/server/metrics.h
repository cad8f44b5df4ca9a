// What Prometheus is told. docs/operations.md lists it.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "ringattn/v1/ringattn.pb.h"

namespace ringattn::coordinator {

struct Cluster;

// For any thread. `method` is the name of a call, such as "Encode".
class Metrics {
 public:
  Metrics();
  ~Metrics();

  void CountCall(const char* method, const absl::StatusOr<v1::Report>& outcome);
  void CountTokens(const char* method, int64_t tokens);
  void CountInterruption();

  // These counts and the cluster's present state, in Prometheus's text format.
  std::string Render(const Cluster& cluster) const;

 private:
  struct Families;
  const std::unique_ptr<Families> families_;
};

}  // namespace ringattn::coordinator
