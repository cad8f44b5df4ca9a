// The C++ client on the routes that go round the coordinator.
#include <algorithm>
#include <csignal>
#include <fstream>
#include <future>

#include "coordinator/jobs/transfer_plan.h"
#include "tests/service/calls.h"
#include "tests/support/status_matchers.h"

namespace ringattn::test {
namespace {

const std::map<v1::Route, std::string> kRoutes = {{v1::ROUTE_COORDINATOR, "coordinator"},
                                                  {v1::ROUTE_DIRECT, "direct"},
                                                  {v1::ROUTE_SHARED_MEMORY, "shared-memory"}};

client::CallOptions By(v1::Route route) { return {.timeout = kLongEnough, .route = route}; }

// Each query sees only its own key, so the output is V.
v1::AttendHeader OwnKeyHeader(int64_t tokens) {
  v1::AttendHeader header = AttendCall({.heads = 4, .head_size = 128, .lengths = {1}}, 2).header;
  for (v1::TensorInfo& info : *header.mutable_tensors()) info.set_shape(0, tokens);
  header.clear_input_lengths();
  header.clear_kv_lengths();
  header.mutable_options()->mutable_window();
  return header;
}

client::TensorBytes AllOf(std::span<const std::byte> bytes) {
  return {{"q", bytes}, {"k", bytes}, {"v", bytes}};
}

TEST(DataHost, IsLoopbackUnlessTheCoordinatorIsExposed) {
  EXPECT_EQ(coordinator::DataHost({"localhost"}, "192.0.2.7"), "127.0.0.1");
  EXPECT_EQ(coordinator::DataHost({"::1"}, "::1"), "::1");
  EXPECT_EQ(coordinator::DataHost({"0.0.0.0"}, "192.0.2.7"), "192.0.2.7");
  EXPECT_EQ(coordinator::DataHost({"0.0.0.0"}, "127.0.0.1"), "0.0.0.0");
}

TEST(Routes, GiveTheSameBitsUnderTls) {
  const TempFolder keys;
  const std::string pem = keys.path() / "tls.pem";
  const std::string key = keys.path() / "tls.key";
  Process openssl({"openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt",
                   "ec_paramgen_curve:prime256v1", "-nodes", "-subj", "/CN=test", "-addext",
                   "subjectAltName=IP:127.0.0.1", "-out", pem, "-keyout", key},
                  keys.path() / "log");
  ASSERT_EQ(openssl.Wait(), 0) << openssl.Log();
  std::string authority;
  std::getline(std::ifstream(pem), authority, '\0');
  Service service({.ranks = 3,
                   .coordinator = {"--tls-cert", pem, "--tls-key", key},
                   .worker = {"--tls-ca", pem},
                   .credentials = {.authority = authority}});
  ASSERT_TRUE(service.Start());
  const client::Client client = service.client();
  const AttentionSpec spec = {.heads = 2, .head_size = 8, .lengths = {70, 0, 9}, .causal = true};
  AttentionSpec biased = spec;
  biased.alibi_slopes = {0.5, 0.25};
  AttentionSpec masked = biased;
  masked.lengths = {700, 0, 90};
  masked.block_mask = RandomBlockMask(masked, 64, 2, 0.5, 1);
  for (const AttendCall& call : {AttendCall(biased, 3), AttendCall(masked, 3),
                                 AttendCall(spec, 3, {.padded = true, .fused = true})}) {
    const auto relayed = call.Run(client);
    for (const auto& [route, name] : kRoutes) {
      const auto result = call.Run(client, By(route));
      ASSERT_TRUE(call.IsRight(result)) << name;
      EXPECT_EQ(result->report.route(), name);
      EXPECT_TRUE(std::ranges::equal(result->out.data, relayed->out.data)) << name;
      EXPECT_TRUE(std::ranges::equal(result->lse.data, relayed->lse.data)) << name;

      AttendCall cut = call;
      cut.bytes.begin()->second.pop_back();
      EXPECT_THAT(cut.Run(client, By(route)).status().ToString(),
                  testing::HasSubstr("bytes, but its shape needs"));
    }
  }
}

TEST(Routes, UseSharedMemoryInPlaceAndKeepItsResults) {
  Service service({.ranks = 2});
  ASSERT_TRUE(service.Start());
  const client::Client client = service.client();
  const auto values = client::AllocateShared(2048 * 1024);
  ASSERT_OK(values);
  std::vector<client::AttendResult> results;
  for (const std::byte fill : {std::byte{0x3C}, std::byte{0x3D}}) {
    std::ranges::fill(*values, fill);
    const auto result = client.Attend(OwnKeyHeader(2048), AllOf(*values));
    ASSERT_OK(result);
    EXPECT_EQ(result->report.route(), "shared-memory");
    results.push_back(*result);
  }
  EXPECT_EQ(std::ranges::count(results[0].out.data, std::byte{0x3C}), std::ssize(*values));
  EXPECT_EQ(std::ranges::count(results[1].out.data, std::byte{0x3D}), std::ssize(*values));
}

// A stopped rank holds the call at its start.
TEST(Routes, HeedCancellationDeadlinesAndLostRanks) {
  Service service({.ranks = 2});
  ASSERT_TRUE(service.Start());
  const client::Client client = service.client();
  const AttendCall call({.heads = 2, .head_size = 8, .lengths = {50}}, 2);
  for (const v1::Route route : {v1::ROUTE_DIRECT, v1::ROUTE_SHARED_MEMORY}) {
    const auto run = [&](const client::CallOptions& options) {
      EXPECT_TRUE(Eventually([&] { return service.Status().running_jobs() == 0; }));
      service.worker(1).Signal(SIGSTOP);
      auto result =
          std::async(std::launch::async, [&, options] { return call.Run(client, options); });
      EXPECT_TRUE(Eventually([&] {
        return service.Status().running_jobs() == 1 ||
               result.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
      }));
      return result;
    };
    EXPECT_TRUE(absl::IsDeadlineExceeded(
        run({.timeout = absl::Milliseconds(200), .route = route}).get().status()));
    service.worker(1).Signal(SIGCONT);

    std::stop_source stop;
    auto cancelled = run({.stop = stop.get_token(), .route = route});
    stop.request_stop();
    EXPECT_TRUE(absl::IsCancelled(cancelled.get().status()));
    service.worker(1).Signal(SIGCONT);

    auto replayed = run(By(route));
    service.worker(1).Signal(SIGKILL);
    ASSERT_TRUE(service.HasRanks(1));
    service.StartWorker(1);
    EXPECT_TRUE(call.IsRight(replayed.get()));
  }
}

}  // namespace
}  // namespace ringattn::test
