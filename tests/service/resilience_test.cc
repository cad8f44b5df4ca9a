// Lost ranks, lost clients, overload, shutdown and access, with real processes.
#include <atomic>
#include <csignal>
#include <fstream>
#include <future>
#include <iostream>
#include <list>
#include <random>
#include <sstream>
#include <thread>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "ringattn/internal/bench.pb.h"
#include "tests/service/calls.h"
#include "tests/service/faults.h"
#include "tests/service/raw_calls.h"
#include "tests/support/status_matchers.h"

namespace ringattn::test {
namespace {

using absl::StatusCode;
using testing::HasSubstr;

AttentionSpec Small() { return {.heads = 2, .head_size = 8, .lengths = {90}}; }

// An Attend that holds its reservation, because its client has sent nothing but the header.
std::unique_ptr<RawCall> BeginUpload(const Service& service, const AttendCall& call) {
  const int before = service.Status().running_jobs();
  auto raw = std::make_unique<RawCall>(service.address(), kAttend);
  raw->SendHeader(call.header);
  EXPECT_TRUE(Eventually([&] { return service.Status().running_jobs() > before; }));
  return raw;
}

absl::Status FinishUpload(RawCall& raw, const AttendCall& call) {
  for (const auto& [name, data] : call.bytes) raw.SendChunk(name, data);
  return raw.Finish().status();
}

TEST(Recovery, SurvivesRandomFaults) { RunFaultRounds({}, 10, 1e-4); }

TEST(Recovery, AStickyErrorEndsTheWorker) { BreakDevices({}); }

TEST(Recovery, AnAttendThatLosesARankIsUnavailableAndItsWideSuccessorWaits) {
  Service service({.ranks = 3});
  ASSERT_TRUE(service.Start());
  const AttendCall wide(Small(), 3), narrow(Small(), 2);
  const auto upload = BeginUpload(service, wide);
  service.worker(1).Signal(SIGKILL);
  ASSERT_TRUE(service.HasRanks(2));
  EXPECT_TRUE(FailsWith(FinishUpload(*upload, wide), StatusCode::kUnavailable));

  auto waiting = std::async([&] { return wide.Run(service.client()); });
  ASSERT_TRUE(Eventually([&] { return service.Status().queued_jobs() == 1; }));
  EXPECT_TRUE(narrow.IsRight(narrow.Run(service.client())));
  service.StartWorker(1);
  EXPECT_TRUE(wide.IsRight(waiting.get()));
}

TEST(Recovery, TheClientSendsAnAttendAgain) {
  Service service({.ranks = 2, .coordinator = {"--heartbeat-timeout", "3"}});
  ASSERT_TRUE(service.Start());
  const AttendCall call(Small(), 2);
  service.worker(1).Signal(SIGSTOP);
  auto result = std::async([&] { return call.Run(service.client()); });
  ASSERT_TRUE(Eventually([&] { return service.Status().running_jobs() == 1; }));
  service.StartWorker(1);
  EXPECT_TRUE(call.IsRight(result.get()));
  EXPECT_THAT(service.coordinator().Log(), HasSubstr("Attend failed: UNAVAILABLE"));
}

TEST(Recovery, AJobPastItsTimeoutIsStoppedAndItsWorkerLives) {
  Service service({.ranks = 1, .coordinator = {"--step-timeout", "2"}});
  ASSERT_TRUE(service.Start());
  const int64_t idle = service.MemoryUsed();
  const AttendCall call({.heads = 4, .head_size = 1, .lengths = {300'000}}, 1);
  EXPECT_TRUE(FailsWith(FinishUpload(*BeginUpload(service, call), call), StatusCode::kUnavailable,
                        "did not answer in time"));
  EXPECT_TRUE(service.IsIdle(idle));
  EXPECT_EQ(service.Status().ranks_size(), 1);
}

TEST(Recovery, ALongKernelIsNoStallAndAnAbortThatHangsEndsTheWorker) {
  Service service({.ranks = 1,
                   .coordinator = {"--heartbeat-timeout", "2", "--step-timeout", "2.5"},
                   .worker = {"--abort-timeout", "0.1", "--threads", "1"}});
  ASSERT_TRUE(service.Start());
  // One kernel of many minutes, as a benchmark is not cut into slices.
  internal::BenchRequest bench;
  bench.mutable_attend()->set_tokens(1'000'000);
  bench.mutable_attend()->set_heads(1);
  bench.mutable_attend()->set_head_size(1);
  EXPECT_TRUE(FailsWith(RawCall(service.address(), kBench).Send(bench.SerializeAsString()).Finish(),
                        StatusCode::kUnavailable, "did not answer in time"));
  EXPECT_EQ(service.worker(0).Wait(), 1);
  EXPECT_THAT(service.worker(0).Log(), HasSubstr("--abort-timeout"));
  EXPECT_TRUE(Eventually([&] { return !IsServing(service.address()).value_or(true); }));
}

TEST(Recovery, RetriesAreBounded) {
  // No step is this quick, so every attempt fails.
  Service service({.ranks = 2, .coordinator = {"--step-timeout", "0.000001"}});
  ASSERT_TRUE(service.Start());
  EXPECT_TRUE(FailsWith(EncodeCall({}, {300}, 2).Run(service.client()), StatusCode::kUnavailable,
                        "did not answer in time"));
  EXPECT_TRUE(service.HasRanks(2));
}

TEST(Recovery, AWorkerThatCannotConnectGivesWay) {
  Service service({.ranks = 3});
  ASSERT_TRUE(service.Start());
  service.worker(2).Signal(SIGKILL);
  ASSERT_TRUE(service.HasRanks(2));
  service.StartWorker(2, {"--address", "not an address"});
  ASSERT_TRUE(Eventually(
      [&] { return service.coordinator().Log().find("rank 2 is kept out") != std::string::npos; }));
  EXPECT_TRUE(service.HasRanks(2));
  const EncodeCall call({}, {50}, 2);
  EXPECT_TRUE(call.IsRight(call.Run(service.client())));
}

TEST(Recovery, FaultsMayOverlapEachOtherAndTheRecovery) {
  Service service({.coordinator = {"--heartbeat-timeout", "2", "--max-attempts", "100"}});
  ASSERT_TRUE(service.Start());
  const EncodeCall call({}, {200, 30}, 2);
  const std::jthread load([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) ASSERT_TRUE(call.IsRight(call.Run(service.client())));
  });
  std::mt19937 random(7);
  for (int round = 0; round < 6; ++round) {
    // The second rank fails while the others connect without the first.
    const int first = static_cast<int>(random() % 4), second = (first + 1) % 4;
    service.worker(first).Signal(SIGKILL);
    absl::SleepFor(absl::Milliseconds(random() % 30));
    service.worker(second).Signal(round % 2 == 0 ? SIGKILL : SIGSTOP);
    ASSERT_TRUE(service.HasRanks(2));
    ASSERT_TRUE(call.IsRight(call.Run(service.client())));
    service.StartWorker(first);
    service.StartWorker(second);
    ASSERT_TRUE(service.HasRanks(4));
  }
}

TEST(Recovery, WorkersOutliveTheCoordinator) {
  Service service({.ranks = 2});
  ASSERT_TRUE(service.Start());
  const std::string epoch = service.Status().epoch();
  service.coordinator().Signal(SIGKILL);
  ASSERT_TRUE(service.StartCoordinator());
  ASSERT_TRUE(service.HasRanks(2));
  EXPECT_NE(service.Status().epoch(), epoch);
  const EncodeCall call({}, {50}, 2);
  EXPECT_TRUE(call.IsRight(call.Run(service.client())));
}

TEST(Recovery, WorkersExitIfTheCoordinatorStaysAway) {
  Service service({.ranks = 1, .worker = {"--coordinator-timeout", "0.5"}});
  ASSERT_TRUE(service.Start());
  service.coordinator().Signal(SIGKILL);
  EXPECT_EQ(service.worker(0).Wait(), 1);
  EXPECT_THAT(service.worker(0).Log(), HasSubstr("--coordinator-timeout"));
}

TEST(Admission, ASlowClientHoldsNoRankAndAVanishedOneNoMemory) {
  Service service({.ranks = 2, .coordinator = {"--max-calls", "2"}});
  ASSERT_TRUE(service.Start());
  const int64_t idle = service.MemoryUsed();
  const AttendCall call(Small(), 2);
  auto first = BeginUpload(service, call);
  EXPECT_TRUE(call.IsRight(call.Run(service.client())));

  const auto second = BeginUpload(service, call);
  EXPECT_TRUE(FailsWith(call.Run(service.client()), StatusCode::kResourceExhausted, "full"));
  first.reset();
  EXPECT_OK(FinishUpload(*second, call));
  EXPECT_TRUE(service.IsIdle(idle));
}

TEST(Admission, ShortCallsThatAreCancelledInTheQueueLeaveIt) {
  Service service({.ranks = 1, .coordinator = {"--heartbeat-timeout", "600"}});
  ASSERT_TRUE(service.Start());
  service.worker(0).Signal(SIGSTOP);
  const EncodeCall call({}, {3}, 0, v1::POOLING_MEAN);
  auto running = std::async([&] { return call.Run(service.client()); });
  ASSERT_TRUE(Eventually([&] { return service.Status().running_jobs() == 1; }));
  std::list<RawCall> queued;
  while (queued.size() < 20) {
    queued.emplace_back(service.address(), kEncode).Send(call.request.SerializeAsString());
  }
  EXPECT_TRUE(Eventually([&] { return service.Status().queued_jobs() == 20; }));
  while (queued.size() > 5) queued.pop_front();
  EXPECT_TRUE(Eventually([&] { return service.Status().queued_jobs() == 5; }));
  service.worker(0).Signal(SIGCONT);
  EXPECT_TRUE(call.IsRight(running.get()));
  for (RawCall& raw : queued) EXPECT_OK(raw.Finish());
}

TEST(Admission, TheQueueIsBoundedInBytes) {
  Service service({.ranks = 2, .coordinator = {"--queue-memory", "1000"}});
  ASSERT_TRUE(service.Start());
  service.worker(1).Signal(SIGKILL);
  ASSERT_TRUE(service.HasRanks(1));
  const EncodeCall wide({}, {300}, 2), narrow({}, {3}, 1);
  auto waiting = std::async([&] { return wide.Run(service.client()); });
  ASSERT_TRUE(Eventually([&] { return service.Status().queued_jobs() == 1; }));
  EXPECT_TRUE(FailsWith(narrow.Run(service.client()), StatusCode::kResourceExhausted, "is 1000"));
  service.StartWorker(1);
  EXPECT_TRUE(wide.IsRight(waiting.get()));
  EXPECT_TRUE(narrow.IsRight(narrow.Run(service.client())));
}

TEST(Admission, AnIdleClientIsCancelled) {
  Service service({.ranks = 1, .coordinator = {"--client-timeout", "1"}});
  ASSERT_TRUE(service.Start());
  const int64_t idle = service.MemoryUsed();
  const auto upload = BeginUpload(service, AttendCall(Small(), 1));
  EXPECT_TRUE(service.IsIdle(idle));
  EXPECT_TRUE(FailsWith(upload->Finish(), StatusCode::kCancelled));
}

TEST(Admission, AJobThatCanNeverFitIsRefusedBeforeItsUpload) {
  Service service({.ranks = 2});
  ASSERT_TRUE(service.Start());
  v1::AttendHeader header = AttendCall(Small(), 0).header;
  header.clear_input_lengths();
  for (v1::TensorInfo& tensor : *header.mutable_tensors()) {
    tensor.set_shape(0, 500'000'000);
    tensor.set_shape(1, 256);
  }
  EXPECT_TRUE(FailsWith(RawCall(service.address(), kAttend).SendHeader(header).Finish(),
                        StatusCode::kResourceExhausted, "on each of 2 ranks, but the limit is"));
}

TEST(Admission, ARequestThatWouldSwellIsRefusedBeforeItIsParsed) {
  Service service({.ranks = 1});
  ASSERT_TRUE(service.StartCoordinator());
  std::string empty_sequences(6'000'000, '\0');
  for (size_t at = 0; at < empty_sequences.size(); at += 2) empty_sequences[at] = '\x0A';
  const auto encode = [&](const std::string& wire) {
    return RawCall(service.address(), kEncode).Send(wire).Finish();
  };
  EXPECT_TRUE(FailsWith(encode(empty_sequences), StatusCode::kInvalidArgument,
                        "holds 3000000 nested messages and strings, but the limit is 2097152"));
  EXPECT_TRUE(FailsWith(encode("\x0A\x7F"), StatusCode::kInvalidArgument, "not a valid"));
}

TEST(Admission, ABatchThatDoesNotFitRunsInParts) {
  Service service({.ranks = 1});
  ASSERT_TRUE(service.Start());
  const int64_t weights = service.MemoryUsed();
  const auto restart_with = [&](int64_t spare) {
    service.worker(0).Signal(SIGKILL);
    ASSERT_TRUE(Eventually([&] { return !service.Status().ready(); }));
    service.StartWorker(0, {"--memory-budget", std::to_string(weights + spare)});
    ASSERT_TRUE(service.HasRanks(1));
  };
  EncodeCall call({}, {100}, 0);
  restart_with(16384);
  const absl::Status refusal = call.Run(service.client()).status();
  const std::string prefix = "the job needs ";
  ASSERT_TRUE(FailsWith(refusal, StatusCode::kResourceExhausted, prefix));

  // Exactly what one sequence needs.
  restart_with(std::stoll(absl::StrCat(refusal.message().substr(prefix.size()))));
  EXPECT_TRUE(call.IsRight(call.Times(12).Run(service.client())));
}

TEST(Cancellation, CallsWithShortDeadlinesLeaveNothingBehind) {
  Service service;
  ASSERT_TRUE(service.Start());
  const int64_t idle = service.MemoryUsed();
  const std::string epoch = service.Status().epoch();
  EncodeCall hurried({}, {300, 200}, 3);
  hurried.Times(4);
  const AttendCall attend(Small(), 4);
  const EncodeCall ordinary({}, {80, 3}, 4), pooled({}, {20}, 0, v1::POOLING_MEAN);
  std::atomic<int> missed = 0;
  const auto run = [&](int seed) {
    std::mt19937 random(seed);
    const client::Client client = service.client();
    for (int call = 0; call < 250; ++call) {
      const client::CallOptions briefly = {.timeout = absl::Milliseconds(1 + random() % 50)};
      const auto late = [&](const absl::Status& status) {
        // The deadline may strike at the server first, or be foreseen there.
        return (absl::IsDeadlineExceeded(status) || absl::IsCancelled(status) ||
                FailsWith(status, StatusCode::kResourceExhausted, "must finish within")) &&
               ++missed > 0;
      };
      if (call % 3 == 0) {
        const auto result = attend.Run(client, briefly);
        EXPECT_TRUE(late(result.status()) || attend.IsRight(result)) << result.status();
      } else {
        const EncodeCall& encode = call % 3 == 1 ? hurried : pooled;
        const auto result = client.Encode(encode.request, briefly);
        EXPECT_TRUE(late(result.status()) || encode.IsRight(result)) << result.status();
      }
      if (call % 25 != 0) continue;
      EXPECT_TRUE(ordinary.IsRight(ordinary.Run(client)));
      EXPECT_TRUE(attend.IsRight(attend.Run(client)));
    }
  };
  { const std::jthread a(run, 1), b(run, 2), c(run, 3), d(run, 4); }
  std::cout << missed << " of 1000 calls missed their deadlines\n";
  EXPECT_GT(missed, 0);
  EXPECT_TRUE(service.IsIdle(idle));
  EXPECT_EQ(service.Status().epoch(), epoch);
}

TEST(Shutdown, SigtermLetsRunningCallsFinish) {
  Service service({.ranks = 2});
  ASSERT_TRUE(service.Start());
  ASSERT_TRUE(Eventually([&] { return IsServing(service.address()).value_or(false); }));
  const AttendCall call(Small(), 2);
  const auto upload = BeginUpload(service, call);
  service.coordinator().Signal(SIGTERM);
  service.worker(1).Signal(SIGTERM);
  ASSERT_TRUE(Eventually([&] { return !IsServing(service.address()).value_or(true); }));
  EXPECT_TRUE(FailsWith(call.Run(service.client()), StatusCode::kUnavailable, "shutting down"));
  EXPECT_OK(FinishUpload(*upload, call));
  EXPECT_EQ(service.coordinator().Wait(), 0);
  EXPECT_EQ(service.worker(1).Wait(), 0);
  service.worker(0).Signal(SIGTERM);
  EXPECT_EQ(service.worker(0).Wait(), 0);
}

TEST(Access, TokensGuardAllButHealth) {
  const TempFolder keys;
  keys.Write("client", "\xEF\xBB\xBFsesame\r\n");
  keys.Write("worker", "crew\n");
  keys.Write("worker-utf16", std::string("\xFF\xFE"
                                         "c\0r\0e\0w\0\r\0\n\0",
                                         14));
  Service service({.ranks = 1,
                   .coordinator = {"--token-file", keys.path() / "client", "--worker-token-file",
                                   keys.path() / "worker"}});
  ASSERT_TRUE(service.StartCoordinator());
  for (const Arguments& flags : {Arguments{}, Arguments{"--token-file", keys.path() / "client"}}) {
    service.StartWorker(0, flags);
    EXPECT_EQ(service.worker(0).Wait(), 2);
  }
  EXPECT_THAT(IsServing(service.address()), absl::StatusOr<bool>(false));
  service.StartWorker(0, {"--token-file", keys.path() / "worker-utf16"});
  EXPECT_TRUE(Eventually([&] { return IsServing(service.address()).value_or(false); }));

  for (const char* method :
       {kAttend, kGetStatus, kBench, kEncode, "/ringattn.internal.Bench/Plan",
        "/ringattn.v1.RingAttention/GetModel", "/ringattn.internal.Cluster/RunTasks",
        "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"}) {
    for (const char* token : {"", "sesamE"}) {
      EXPECT_TRUE(FailsWith(RawCall(service.address(), method, {token}).Send("").Finish(),
                            StatusCode::kUnauthenticated))
          << method;
    }
  }
  EXPECT_TRUE(FailsWith(service.client().GetStatus(), StatusCode::kUnauthenticated));
  const client::Client client(service.address(), {.token = "sesame"});
  const AttendCall attend(Small(), 1);
  EXPECT_TRUE(attend.IsRight(attend.Run(client)));
  EXPECT_OK(client.GetModel());
  EXPECT_OK(client.GetStatus());
}

TEST(Access, TheClientRefusesMalformedCredentials) {
  const std::string pem = "-----BEGIN CERTIFICATE-----";
  for (const client::Credentials& credentials : {client::Credentials{.token = "sesame\n"},
                                                 {.authority = "ca.pem"},
                                                 {.authority = pem, .key = pem},
                                                 {.certificate = pem, .key = pem}}) {
    EXPECT_TRUE(FailsWith(client::Client("127.0.0.1:0", credentials).GetStatus(),
                          StatusCode::kInvalidArgument));
  }
}

TEST(Access, MutualTlsAdmitsOnlyCertificateHolders) {
  const TempFolder keys;
  const std::string certificate = keys.path() / "cert.pem", key = keys.path() / "key.pem";
  Process openssl({"openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt",
                   "ec_paramgen_curve:prime256v1", "-nodes", "-days", "1", "-subj", "/CN=ringattn",
                   "-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key},
                  keys.path() / "log");
  ASSERT_EQ(openssl.Wait(), 0) << openssl.Log();
  const auto read = [](const std::string& path) {
    return (std::ostringstream() << std::ifstream(path).rdbuf()).str();
  };
  const std::string pem = read(certificate);
  Service service(
      {.ranks = 1,
       .coordinator = {"--tls-cert", certificate, "--tls-key", key, "--tls-client-ca", certificate},
       .worker = {"--tls-cert", certificate, "--tls-key", key, "--tls-ca", certificate},
       .credentials = {.authority = pem, .certificate = pem, .key = read(key)}});
  ASSERT_TRUE(service.Start());

  const EncodeCall call({}, {9}, 1);
  EXPECT_TRUE(call.IsRight(call.Run(service.client())));
  for (const client::Credentials& lacking : {client::Credentials{.authority = pem}, {}}) {
    EXPECT_TRUE(
        FailsWith(call.Run(client::Client(service.address(), lacking)), StatusCode::kUnavailable));
  }

  Process stranger({Binary("ringattn-worker"), "--coordinator", service.address(), "--rank", "0",
                    "--device", "cpu", "--tls-ca", certificate, "--coordinator-timeout", "0.3"},
                   keys.path() / "stranger");
  EXPECT_EQ(stranger.Wait(), 1);
  EXPECT_THAT(stranger.Log(), HasSubstr("failed to connect"));
}

}  // namespace
}  // namespace ringattn::test
