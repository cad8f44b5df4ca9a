#include "tests/service/harness.h"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <iostream>
#include <sstream>
#include <utility>

#include "absl/time/clock.h"

namespace ringattn::test {
namespace {

Arguments operator+(Arguments first, const Arguments& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

}  // namespace

bool Eventually(const std::function<bool()>& condition) {
  for (const absl::Time deadline = absl::Now() + kLongEnough; absl::Now() < deadline;) {
    if (condition()) return true;
    absl::SleepFor(absl::Milliseconds(10));
  }
  return false;
}

std::string Binary(const std::string& name) {
  return std::filesystem::read_symlink("/proc/self/exe").parent_path() / name;
}

Process::Process(const Arguments& command, std::filesystem::path log) : log_(std::move(log)) {
  std::vector<char*> argv;
  for (const std::string& word : command) argv.push_back(const_cast<char*>(word.c_str()));
  argv.push_back(nullptr);
  const int output = open(log_.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
  // Unlike fork, vfork runs none of gRPC's handlers.
  pid_ = vfork();
  if (pid_ == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    dup2(output, STDOUT_FILENO);
    dup2(output, STDERR_FILENO);
    execvp(argv[0], argv.data());
    _exit(127);
  }
  close(output);
  if (pid_ < 0) status_ = 127;
}

Process::~Process() {
  Signal(SIGKILL);
  Wait();
}

void Process::Signal(int number) const {
  if (!status_) kill(pid_, number);
}

int Process::Wait() {
  Eventually([this] {
    int status = 0;
    if (!status_ && waitpid(pid_, &status, WNOHANG) == pid_) {
      status_ = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
    }
    return status_.has_value();
  });
  return status_.value_or(-1);
}

std::string Process::Log() const {
  std::ostringstream text;
  text << std::ifstream(log_).rdbuf();
  return text.str();
}

Service::Service(ServiceOptions options) : options_(std::move(options)) {
  options_.model.Save(folder_);
}

Service::~Service() {
  if (under_mpi_) {  // If mpirun were killed, its daemons would stay.
    coordinator_->Signal(SIGTERM);
    EXPECT_NE(coordinator_->Wait(), -1);
  }
  if (!testing::Test::HasFailure()) return;
  if (coordinator_ != nullptr) std::cerr << coordinator_->Log();
  for (const auto& [rank, worker] : workers_) std::cerr << worker->Log();
}

Arguments Service::CoordinatorCommand() const {
  return Arguments{Binary("ringattn-coordinator"), "--listen", address_, "--address-file",
                   folder_.path() / "address"} +
         options_.coordinator;
}

Arguments Service::WorkerCommand() const {
  return Arguments{Binary(options_.worker_program),
                   "--device",
                   options_.device,
                   "--model",
                   folder_.path(),
                   "--model-name",
                   "tiny"} +
         options_.worker;
}

bool Service::Launch(const Arguments& command) {
  const std::filesystem::path file = folder_.path() / "address";
  coordinator_.reset();
  std::filesystem::remove(file);
  coordinator_ = std::make_unique<Process>(command, folder_.path() / "coordinator.log");
  if (!Eventually([&] { return std::filesystem::exists(file); })) return false;
  std::ifstream(file) >> address_;
  return true;
}

bool Service::StartCoordinator() {
  return Launch(CoordinatorCommand() + Arguments{"--ranks", std::to_string(options_.ranks)});
}

void Service::StartWorker(int rank, const Arguments& extra) {
  const std::string number = std::to_string(rank);
  const Arguments place = {
      "--coordinator", address_, "--rank",        number,
      "--local-rank",  number,   "--local-ranks", std::to_string(options_.ranks)};
  workers_.erase(rank);
  workers_[rank] = std::make_unique<Process>(WorkerCommand() + place + extra,
                                             folder_.path() / ("rank" + number + ".log"));
}

bool Service::Start() {
  if (!StartCoordinator()) return false;
  for (int rank = 0; rank < options_.ranks; ++rank) StartWorker(rank);
  return HasRanks(options_.ranks);
}

bool Service::StartUnderMpi() {
  under_mpi_ = true;
  const Arguments mpirun = {
      "mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to",          "none", "--mca",
      "btl",    "self,vader",          "--mca",           "oob_tcp_if_include", "lo"};
  return Launch(mpirun + Arguments{"-n", "1"} + CoordinatorCommand() +
                Arguments{":", "-n", std::to_string(options_.ranks)} + WorkerCommand()) &&
         HasRanks(options_.ranks);
}

v1::ServiceStatus Service::Status() const {
  return client().GetStatus({.timeout = kLongEnough}).value_or(v1::ServiceStatus());
}

bool Service::HasRanks(int count) const {
  return Eventually([&] {
    const v1::ServiceStatus status = Status();
    return status.ready() && status.ranks_size() == count;
  });
}

int64_t Service::MemoryUsed() const {
  const v1::ServiceStatus status = Status();
  int64_t bytes = 0;
  for (const v1::Rank& rank : status.ranks()) bytes += rank.memory_used_bytes();
  return bytes;
}

bool Service::IsIdle(int64_t bytes) const {
  return Eventually([&] {
    const v1::ServiceStatus status = Status();
    return status.queued_jobs() + status.running_jobs() == 0 && MemoryUsed() == bytes;
  });
}

}  // namespace ringattn::test
