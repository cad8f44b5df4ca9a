// Real daemons on loopback, from the folder that holds the test's own binary.
#pragma once

#include <sys/types.h>

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "ringattn/client.h"
#include "tests/encoder/checkpoint.h"

namespace ringattn::test {

using Arguments = std::vector<std::string>;

inline constexpr absl::Duration kLongEnough = absl::Seconds(90);

// Polls another process's state. False if `condition` has not come true in time.
bool Eventually(const std::function<bool()>& condition);

std::string Binary(const std::string& name);

// A child, which does not outlive this object or the thread that made it.
class Process {
 public:
  Process(const Arguments& command, std::filesystem::path log);
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  void Signal(int number) const;
  // Its exit status, 128 + the signal that ended it, or -1 if it goes on running.
  int Wait();
  std::string Log() const;

 private:
  const std::filesystem::path log_;
  pid_t pid_ = 0;
  std::optional<int> status_;
};

struct ServiceOptions {
  int ranks = 4;
  std::string device = "cpu";
  TinyBert model;
  Arguments coordinator;
  Arguments worker;
  client::Credentials credentials;
  std::string worker_program = "ringattn-worker";
};

// Prints its daemons' logs if the test has failed.
class Service {
 public:
  explicit Service(ServiceOptions options = {});
  ~Service();

  // The coordinator and every worker. False if they do not become ready.
  bool Start();
  bool StartUnderMpi();

  // A later coordinator listens where the first did.
  bool StartCoordinator();
  void StartWorker(int rank, const Arguments& extra = {});

  // Waits until exactly `count` ranks are live.
  bool HasRanks(int count) const;
  // Waits until no job is left, and the ranks hold `bytes` in all.
  bool IsIdle(int64_t bytes) const;
  int64_t MemoryUsed() const;
  v1::ServiceStatus Status() const;

  const ServiceOptions& options() const { return options_; }
  const TempFolder& folder() const { return folder_; }
  const std::string& address() const { return address_; }
  // A new connection, so that no earlier failure delays it.
  client::Client client() const { return client::Client(address_, options_.credentials); }
  Process& coordinator() { return *coordinator_; }
  Process& worker(int rank) { return *workers_.at(rank); }

 private:
  Arguments CoordinatorCommand() const;
  Arguments WorkerCommand() const;
  bool Launch(const Arguments& command);

  const ServiceOptions options_;
  TempFolder folder_;
  bool under_mpi_ = false;
  std::string address_ = "127.0.0.1:0";
  std::unique_ptr<Process> coordinator_;
  std::map<int, std::unique_ptr<Process>> workers_;
};

}  // namespace ringattn::test
