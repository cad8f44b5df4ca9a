// The daemons at work, on CPU ranks.
#include <future>

#include "ringattn/internal/bench.pb.h"
#include "tests/service/calls.h"
#include "tests/service/harness.h"
#include "tests/service/raw_calls.h"
#include "tests/support/status_matchers.h"

namespace ringattn::test {
namespace {

using absl::StatusCode;
using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;

AttentionSpec Small() { return {.heads = 4, .head_size = 10, .lengths = {70, 0, 1, 33}}; }

class ServingTest : public testing::Test {
 protected:
  void SetUp() override { ASSERT_TRUE(service_.Start()); }

  Service service_;
};

TEST_F(ServingTest, AttendsInEveryFormOnAnyRanks) {
  std::vector<AttentionSpec> specs(6, Small());
  specs[1].causal = true;
  specs[1].bucketed_bias = {8, 20, RandomValues(DType::kBF16, 32, 2)};
  specs[2].dense_bias = {DType::kF16, 70, 75};
  specs[3].alibi_slopes = {0.5, 0.25, 0.125, 0.0625};
  specs[3].window = {9, 3};
  specs[3].softcap = 4;
  specs[3].q_scaling = 0.7;
  specs[4].lengths = {0};
  specs[5] = {.dtype = DType::kF32,
              .heads = 4,
              .kv_heads = 2,
              .head_size = 6,
              .v_head_size = 3,
              .lengths = {5, 40, 9},
              .kv_lengths = {50, 7, 0},
              .causal = true};
  int count = 0;
  for (const AttentionSpec& spec : specs) {
    for (const TensorForm form : {TensorForm{}, {true, false}, {false, true}, {true, true}}) {
      if (form.fused && spec.kv_heads > 0) continue;
      for (const int cp_size : {1, 3, 4}) {
        AttendCall call(spec, cp_size, form);
        call.header.mutable_execution()->set_strategy(static_cast<v1::Strategy>(++count % 4));
        EXPECT_TRUE(call.IsRight(call.Run(service_.client()))) << call.header.ShortDebugString();
      }
    }
  }
}

TEST_F(ServingTest, StreamsTensorsOfManyChunks) {
  const AttendCall call(
      {.dtype = DType::kF32, .heads = 33, .head_size = 100, .lengths = std::vector<int64_t>(90, 7)},
      2, {.padded = true, .fused = true});
  EXPECT_TRUE(call.IsRight(call.Run(service_.client())));
}

TEST_F(ServingTest, ChunksMayEndAnywhereAndInterleave) {
  const AttendCall call(Small(), 3, {.padded = true});
  RawCall raw(service_.address(), kAttend);
  raw.SendHeader(call.header);
  for (size_t at = 0; at < call.bytes.at("q").size(); at += 333) {
    for (const char* name : {"v", "q", "k"})
      raw.SendChunk(name, call.bytes.at(name).substr(at, 333));
  }
  ASSERT_OK_AND_ASSIGN(const auto responses, raw.Finish());
  std::string out;
  for (const std::string& bytes : responses) {
    v1::AttendResponse response;
    ASSERT_TRUE(response.ParseFromString(bytes));
    if (response.chunk().tensor() == "out") out += response.chunk().data();
  }
  ASSERT_OK_AND_ASSIGN(const auto whole, call.Run(service_.client()));
  EXPECT_TRUE(std::ranges::equal(std::as_bytes(std::span(out)), whole.out.data));
}

TEST_F(ServingTest, ReportsWhatReallyRan) {
  AttendCall call(Small(), 0);
  ASSERT_OK_AND_ASSIGN(client::AttendResult result, call.Run(service_.client()));
  EXPECT_EQ(result.report.cp_size(), 1);
  EXPECT_EQ(result.report.exchanged_bytes(), 0);

  call.header.mutable_execution()->set_strategy(v1::STRATEGY_HYBRID);
  call.header.mutable_execution()->set_kernel(v1::KERNEL_HOPPER);
  call.header.mutable_plugin_config()->set_sage_attn(true);
  for (const int rank : {3, 1, 0, 2}) call.header.mutable_plugin_config()->add_cp_group(rank);
  ASSERT_OK_AND_ASSIGN(result, call.Run(service_.client()));
  EXPECT_TRUE(call.IsRight(result));
  const v1::Report& report = result.report;
  EXPECT_EQ(report.cp_size(), 4);
  EXPECT_THAT(report.ranks(), ElementsAre(3, 1, 0, 2));
  EXPECT_EQ(report.strategy(), "hybrid");
  EXPECT_THAT(report.mesh(), ElementsAre(2, 2));
  EXPECT_EQ(report.transport(), "gloo");
  EXPECT_EQ(report.kernel(), "cpu");
  EXPECT_EQ(report.precision(), "exact");
  EXPECT_GT(report.exchanged_bytes(), 0);
  EXPECT_THAT(report.notes(), ElementsAre(HasSubstr("hopper"), HasSubstr("sage: ")));
}

TEST_F(ServingTest, EncodesWithEveryPoolingOnAnyRanks) {
  for (int cp_size = 0; cp_size <= 4; ++cp_size) {
    for (int pooling = 0; pooling <= v1::Pooling_MAX; ++pooling) {
      const EncodeCall call({}, {60, 1, 2, 17}, cp_size, static_cast<v1::Pooling>(pooling));
      const auto result = call.Run(service_.client());
      if (pooling == v1::POOLING_LOGITS || pooling == v1::POOLING_SCORES) {  // It has no head.
        EXPECT_TRUE(FailsWith(result, StatusCode::kInvalidArgument, "gives no scores"));
        continue;
      }
      if (pooling == v1::POOLING_LOGPROBS) {
        EXPECT_TRUE(FailsWith(result, StatusCode::kInvalidArgument, "no language head"));
        continue;
      }
      ASSERT_TRUE(call.IsRight(result)) << cp_size << " ranks, pooling " << pooling;
      EXPECT_EQ(result->report.cp_size(), std::max(cp_size, 1));
    }
  }
}

TEST_F(ServingTest, SpreadsACorpusOverTheRanksInBatches) {
  for (const v1::Pooling pooling : {v1::POOLING_MEAN, v1::POOLING_NONE}) {
    EncodeCall call({}, {50, 3, 21}, 0, pooling);
    int64_t last = 0;
    const auto progress = [&](int64_t done, int64_t total) {
      EXPECT_GE(done, std::exchange(last, done));
      EXPECT_EQ(total, 74 * 300);
    };
    const auto result =
        service_.client().Encode(call.Times(300).request, {.on_progress = progress});
    ASSERT_TRUE(call.IsRight(result));
    EXPECT_EQ(last, 74 * 300);
    EXPECT_EQ(result->report.cp_size(), 1);
    EXPECT_GT(result->report.ranks_size(), 1);
  }
}

TEST_F(ServingTest, RunsJobsOnOverlappingGroupsAtOnce) {
  std::vector<std::future<void>> clients(8);
  for (int seed = 0; seed < 8; ++seed) {
    clients[seed] = std::async([this, seed] {
      for (int round = 0; round < 10; ++round) {
        const AttendCall attend(Small(), 1 + (seed + round) % 4);
        EXPECT_TRUE(attend.IsRight(attend.Run(service_.client())));
        const EncodeCall encode({}, {20, 9}, 1 + (seed * round) % 4, v1::POOLING_MEAN);
        EXPECT_TRUE(encode.IsRight(encode.Run(service_.client())));
      }
    });
  }
}

TEST_F(ServingTest, RefusesBadInputAndGoesOnServing) {
  const int64_t idle = service_.MemoryUsed();
  const AttendCall call(Small(), 4);
  const std::string& q = call.bytes.at("q");
  const auto raw = [&] { return RawCall(service_.address(), kAttend); };
  const auto refused = [](const auto& result, const std::string& message) {
    return FailsWith(result, StatusCode::kInvalidArgument, message);
  };
  EXPECT_TRUE(refused(raw().Finish(), "header"));
  EXPECT_TRUE(refused(raw().SendChunk("q", q).Finish(), "header"));
  EXPECT_TRUE(refused(raw().SendHeader({}).Finish(), "no 'q'"));
  const v1::AttendHeader& header = call.header;
  EXPECT_TRUE(refused(raw().SendHeader(header).SendHeader(header).Finish(), "not a chunk"));
  EXPECT_TRUE(refused(raw().SendHeader(header).SendChunk("x", q).Finish(), "'x'"));
  EXPECT_TRUE(refused(raw().SendHeader(header).SendChunk("k", "abc").Finish(),
                      "k has 3 bytes, but its shape needs 8320"));
  EXPECT_TRUE(refused(raw().SendHeader(header).SendChunk("q", q + "x").Finish(), "8321 bytes"));
  EXPECT_TRUE(refused(raw().SendHeader(header).SendChunk("q", std::string(4 << 20, 0)).Finish(),
                      "chunk.data is 4194304"));

  AttentionSpec sloped = Small();
  sloped.alibi_slopes = {1, 1, NAN, 1};
  EXPECT_TRUE(refused(AttendCall(sloped, 4).Run(service_.client()), "alibi_slopes[2] is nan"));
  EncodeCall encode({}, {5}, 2);
  encode.request.mutable_sequences(0)->set_ids(3, 50);
  EXPECT_TRUE(refused(encode.Run(service_.client()), "ids[3] is 50"));

  const std::string epoch = service_.Status().epoch();
  EXPECT_TRUE(epoch.ends_with(".1")) << epoch;
  EXPECT_TRUE(call.IsRight(call.Run(service_.client())));
  EXPECT_TRUE(service_.IsIdle(idle));
}

TEST_F(ServingTest, DescribesItself) {
  const v1::ServiceStatus status = service_.Status();
  EXPECT_EQ(status.model(), "tiny");
  EXPECT_EQ(status.ranks(3).rank(), 3);
  EXPECT_EQ(status.ranks(3).device(), "cpu");
  ASSERT_OK_AND_ASSIGN(const v1::Model model, service_.client().GetModel());
  EXPECT_EQ(model.max_tokens(), TinyBert::kPositions);
  EXPECT_EQ(model.width(), TinyBert().width());
  EXPECT_EQ(model.pooling(), v1::POOLING_MEAN);
  EXPECT_TRUE(Eventually([&] { return IsServing(service_.address()).value_or(false); }));

  RawCall reflection(service_.address(),
                     "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo");
  ASSERT_OK_AND_ASSIGN(const auto listed, reflection.Send("\x3a\x01*").Finish());  // list_services
  EXPECT_THAT(listed, Contains(HasSubstr("ringattn.v1.RingAttention")));
}

TEST_F(ServingTest, Benchmarks) {
  const auto run = [&](const internal::BenchRequest& request) {
    return RawCall(service_.address(), kBench).Send(request.SerializeAsString()).Finish();
  };
  std::vector<internal::BenchRequest> requests(3);
  internal::AttendBench& attend = *requests[0].mutable_attend();
  attend.set_tokens(128);
  attend.set_heads(2);
  attend.set_head_size(16);
  attend.set_bias("t5");
  requests[1] = requests[0];
  requests[1].mutable_attend()->set_ring_share(8);
  requests[2].mutable_encode()->set_batch(2);
  requests[2].mutable_encode()->set_tokens(64);
  for (internal::BenchRequest& request : requests) {
    request.set_seconds(0.01);
    ASSERT_OK_AND_ASSIGN(const auto responses, run(request));
    internal::BenchResult result;
    ASSERT_TRUE(result.ParseFromString(responses.at(0)));
    EXPECT_GT(result.ms(), 0);
    EXPECT_EQ(result.report().cp_size(), request.attend().ring_share() > 0 ? 1 : 4);
  }
  attend.set_bias("rope");
  requests[1].mutable_attend()->set_ring_rank(8);
  requests[2].mutable_encode()->set_tokens(301);
  EXPECT_TRUE(FailsWith(run(requests[0]), StatusCode::kInvalidArgument, "bias is 'rope'"));
  EXPECT_TRUE(FailsWith(run(requests[1]), StatusCode::kInvalidArgument, "ring_rank is 8"));
  EXPECT_TRUE(FailsWith(run(requests[2]), StatusCode::kInvalidArgument, "tokens is 301"));
}

TEST(Mpirun, IntroducesTheDaemons) {
  Service service({.ranks = 3});
  ASSERT_TRUE(service.StartUnderMpi());
  const EncodeCall call({}, {100, 7}, 3);
  const auto result = call.Run(service.client());
  ASSERT_TRUE(call.IsRight(result));
  EXPECT_THAT(result->report.ranks(), ElementsAre(0, 1, 2));
}

TEST(Daemons, Exit2OnBadFlags) {
  const TempFolder folder;
  const auto expect_refusal = [&](Arguments command, const Arguments& flags, const char* message) {
    command.insert(command.end(), flags.begin(), flags.end());
    std::filesystem::remove(folder.path() / "log");
    Process process(command, folder.path() / "log");
    EXPECT_EQ(process.Wait(), 2) << message;
    EXPECT_THAT(process.Log(), testing::ContainsRegex(std::string("error: .*") + message));
  };
  const Arguments coordinator = {Binary("ringattn-coordinator"), "--listen", "127.0.0.1:0"};
  expect_refusal(coordinator, {}, "--ranks is missing");
  expect_refusal(coordinator, {"--ranks", "0"}, "--ranks is '0'");
  expect_refusal(coordinator, {"--ranks"}, "--ranks needs a value");
  expect_refusal(coordinator, {"--colour"}, "unknown flag --colour");
  expect_refusal(coordinator, {"--listen", "50051"}, "--listen is '50051'");
  expect_refusal(coordinator, {"--step-timeout", "nan"}, "--step-timeout is 'nan'");
  expect_refusal(coordinator, {"--token-file", folder.path()}, "cannot be read");

  Service service({.ranks = 1});
  ASSERT_TRUE(service.StartCoordinator());
  expect_refusal(coordinator, {"--ranks", "1", "--listen", service.address()}, "cannot listen");
  const Arguments worker = {Binary("ringattn-worker"), "--coordinator", service.address(),
                            "--device", "cpu"};
  expect_refusal(worker, {}, "--rank is missing");
  expect_refusal(worker, {"--rank", "1"}, "--rank is 1");
  expect_refusal(worker, {"--rank", "0", "--dtype", "f8"}, "--dtype is 'f8'");
  expect_refusal(worker, {"--rank", "0", "--model", folder.path()}, "config.json");
  expect_refusal(worker, {"--rank", "0", "--transport", "nccl"}, "nccl");
}

}  // namespace
}  // namespace ringattn::test
