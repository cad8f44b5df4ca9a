// Validation, batching and routing: the coordinator's pure functions.
#include <google/protobuf/text_format.h>

#include "coordinator/jobs/row_owners.h"
#include "coordinator/requests/attend_request.h"
#include "coordinator/requests/bench_request.h"
#include "coordinator/requests/encode_request.h"
#include "coordinator/requests/footprint.h"
#include "coordinator/server/access.h"
#include "tests/support/status_matchers.h"

namespace ringattn::coordinator {
namespace {

using testing::ElementsAre;

constexpr int kRanks = 4;
constexpr auto kInvalid = absl::StatusCode::kInvalidArgument;

template <typename Message>
Message FromText(const std::string& text) {
  Message message;
  EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(text, &message)) << text;
  return message;
}

absl::StatusOr<AttendJob> Parse(const std::string& text) {
  return ParseAttend(FromText<v1::AttendHeader>(text), kRanks);
}

std::string T(const std::string& name, const std::string& shape, const std::string& dtype = "2") {
  return "tensors { name: '" + name + "' dtype: " + dtype + " shape: [" + shape + "] } ";
}

std::string Qkv(const std::string& q, const std::string& k, const std::string& v) {
  return T("q", q) + T("k", k) + T("v", v);
}

std::string Packed() { return Qkv("10,4,8", "10,4,8", "10,4,8"); }
std::string Padded() { return Qkv("2,5,4,8", "2,5,4,8", "2,5,4,8"); }
std::string Bias(const std::string& shape) { return T("relative_attention_bias", shape); }
std::string Options(const std::string& text) { return "options { " + text + " } "; }
std::string Plugin(const std::string& text) { return Packed() + "plugin_config { " + text + " } "; }
std::string Lengths(const std::string& list) { return "input_lengths { values: [" + list + "] } "; }
std::string Keys(const std::string& list) { return "kv_lengths { values: [" + list + "] } "; }

struct Refusal {
  std::string request;
  std::string message;
};

void ExpectRefusals(const std::vector<Refusal>& refusals) {
  for (const auto& [request, message] : refusals) {
    EXPECT_TRUE(test::FailsWith(Parse(request), kInvalid, message)) << request;
  }
}

TEST(ParseAttend, RefusesBadBlockMasks) {
  const auto mask = [](const std::string& text) {
    return Packed() + "block_mask { " + text + " } ";
  };
  const std::string huge = Qkv("4194304,1,1", "4194304,1,1", "4194304,1,1");
  const std::string many = Qkv("512,128,16384,1", "512,128,16384,1", "512,128,16384,1");
  EXPECT_OK(Parse(mask("shape: [4, 1, 1] bits: 'abcd'")));
  ExpectRefusals({
      {mask(""), "block_mask is [], but must be [4 or 1, 1, 1] for 10 queries and 10 keys"},
      {mask("shape: [4294967300, 1, 1]"), "block_mask is [4294967300, 1, 1], but must be"},
      {mask("shape: [1, 1, 1, 1, 1, 1, 1, 1, 1]"), "1, ...], but must be"},
      {mask("block_size: -64 shape: [1, 1, 1]"), "block_size is -64"},
      {mask("shape: [4, 1, 1] bits: 'abc'"), "block_mask.bits has 3 bytes, but its shape needs 4"},
      {Packed() + T("block_mask", "1,1,1"), "that goes in the header's field"},
      {huge + "block_mask { shape: [1, 32768, 32768] }", "takes 134217728 bytes"},
      {many + "block_mask { shape: [16384, 1, 1] }", "has 8388608 rows"},
  });
}

TEST(ParseAttend, RefusesBadTensors) {
  const std::string kv = T("k", "10,4,8") + T("v", "10,4,8");
  ExpectRefusals({
      {"", "no 'q'"},
      {T("q", "10,4,8") + T("k", "10,4,8"), "no 'v'"},
      {Packed() + T("mask", "1"), "tensors has 'mask'"},
      {Packed() + T("k", "10,4,8"), "'k' twice"},
      {Packed() + T("qkv", "10,96"), "both 'qkv' and 'q'"},
      {T("q", "10,4,8", "0") + kv, "q has dtype 0"},
      {T("q", "10,4,8", "9") + kv, "q has dtype 9"},
      {T("q", "10,4,8", "1") + kv, "k has dtype f16, but q has dtype f32"},
      {T("q", "") + kv, "q's number of dimensions is 0"},
      {T("q", "1,1,10,4,8") + kv, "q's number of dimensions is 5"},
      {T("q", "10,32") + kv, "q has shape [10, 32]"},
      {T("q", "-1,4,8") + kv, "q has shape [-1, 4, 8]"},
      {T("q", "4611686018427387904,4,8") + kv, "holds at most"},
      {T("q", "0,4611686018427387904,4,8") + kv, "holds at most"},
      {T("q", "1,10,4,8") + kv, "both must be packed or padded"},
      {Qkv("10,0,8", "10,4,8", "10,4,8"), "q's number of heads is 0"},
      {Qkv("10,4,8", "10,0,8", "10,0,8"), "k's number of heads is 0"},
      {Qkv("10,4,257", "10,4,257", "10,4,8"), "q's head size is 257"},
      {Qkv("10,4,8", "10,4,8", "10,4,0"), "v's head size is 0"},
      {Qkv("10,4,8", "10,4,16", "10,4,8"), "k has shape [10, 4, 16] and q has shape [10, 4, 8]"},
      {Qkv("10,4,8", "10,3,8", "10,3,8"), "k's heads must divide q's"},
      {Qkv("10,4,8", "10,2,8", "10,4,8"), "v has shape [10, 4, 8] and k has shape [10, 2, 8]"},
      {Qkv("10,4,8", "10,4,8", "9,4,8"), "v has shape [9, 4, 8]"},
      {Qkv("2,5,4,8", "3,5,4,8", "3,5,4,8"), "batch sizes must be equal"},
      {Qkv("0,5,4,8", "0,5,4,8", "0,5,4,8"), "q's batch size is 0"},
      {Qkv("999999999,0,4,8", "999999999,0,4,8", "999999999,0,4,8"), "batch size is 999999999"},
      {Qkv("1073741825,1,1", "1,1,1", "1,1,1"), "is 1073741825"},
      {Packed() + Options("num_heads: 2"), "num_heads is 2, but q has shape"},
      {T("qkv", "10,96"), "num_heads is unset"},
      {T("qkv", "10,96") + Options("num_heads: 0"), "num_heads is 0"},
      {T("qkv", "10,96") + Options("num_heads: 5"), "num_heads is 5"},
      {T("qkv", "10,900") + Options("num_heads: 1"), "qkv's head size is 300"},
      {T("qkv", "96") + Options("num_heads: 4"), "qkv has shape [96]"},
      {T("qkv", "10,3,4,8") + Options("num_heads: 4"), "qkv has shape [10, 3, 4, 8]"},
  });
}

TEST(ParseAttend, RefusesBadLengths) {
  ExpectRefusals({
      {Packed() + Lengths(""), "the size of input_lengths is 0"},
      {Packed() + Lengths("4,5"), "input_lengths adds up to 9, but q has shape [10, 4, 8]"},
      {Packed() + Lengths("10,-1"), "input_lengths[1] is -1"},
      {Packed() + Lengths("9223372036854775807,11"), "input_lengths[0] is 9223372036854775807"},
      {Padded() + Lengths("5"), "input_lengths has 1 entries"},
      {Padded() + Lengths("5,6"), "input_lengths[1] is 6"},
      {Packed() + Keys("4,6"), "kv_lengths has 2 entries"},
      {Packed() + Lengths("4,6") + Keys("4,5"), "kv_lengths adds up to 9, but k has shape"},
      {Padded() + Keys("1,-2"), "kv_lengths[1] is -2"},
      {Qkv("10,4,8", "12,4,8", "12,4,8") + Lengths("4,6"), "without kv_lengths, input_lengths"},
  });
}

TEST(ParseAttend, RefusesBadOptionsAndBiases) {
  const std::string buckets = Options("max_distance: 128");
  ExpectRefusals({
      {Packed() + Options("q_scaling: 0"), "q_scaling is 0"},
      {Packed() + Options("q_scaling: nan"), "q_scaling is nan"},
      {Packed() + Options("softcap: -1"), "softcap is -1"},
      {Packed() + Options("softcap: inf"), "softcap is inf"},
      {Packed() + Options("window { left: -1 right: 2 }"), "window is (-1, 2)"},
      {Packed() + Options("max_distance: -3"), "max_distance is -3"},
      {Packed() + buckets, "max_distance is 128, but relative_attention_bias is missing"},
      {Packed() + Bias("4,32"), "relative_attention_bias has shape [4, 32]"},
      {Packed() + Bias("3,32") + buckets, "relative_attention_bias has shape [3, 32]"},
      {Packed() + Bias("4,10,10") + buckets, "relative_attention_bias has shape [4, 10, 10]"},
      {Packed() + Bias("4,1") + buckets, "number of buckets is 1"},
      {Packed() + Bias("4,9999999999") + buckets, "number of buckets is 9999999999"},
      {Packed() + Bias("4,32") + Options("max_distance: 8"), "max_distance is 8"},
      {Packed() + Bias("4,10,9"), "relative_attention_bias has shape [4, 10, 9]"},
      {Packed() + Bias("4,9,10"), "relative_attention_bias has shape [4, 9, 10]"},
      {Packed() + Bias("1,10,10"), "relative_attention_bias has shape [1, 10, 10]"},
      {Packed() + T("alibi_slopes", "4"), "alibi_slopes has dtype f16"},
      {Packed() + T("alibi_slopes", "3", "1"), "alibi_slopes has shape [3]"},
      {Packed() + T("alibi_slopes", "4", "1") + Bias("4,10,10"), "a job takes one bias"},
      {Packed() + "execution { cp_size: 5 }", "cp_size is 5"},
      {Packed() + "execution { cp_size: -1 }", "cp_size is -1"},
      {Packed() + "execution { strategy: 7 }", "strategy is 7"},
      {Packed() + "execution { kernel: 7 }", "kernel is 7"},
  });
}

TEST(ParseAttend, RefusesABadPluginConfig) {
  ExpectRefusals({
      {Plugin("num_heads: 3"), "num_heads is 3"},
      {Plugin("num_heads: 4") + Options("num_heads: 2"), "plugin_config.num_heads is 4"},
      {Plugin("head_size: 64"), "plugin_config.head_size is 64"},
      {Plugin("q_scaling: 2") + Options("q_scaling: 3"), "plugin_config.q_scaling is 2"},
      {Plugin("q_scaling: -2"), "q_scaling is -2"},
      {Plugin("context_fmha_type: 3"), "plugin_config.context_fmha_type is 3"},
      {Plugin("context_fmha_type: 0") + "execution { kernel: KERNEL_HOPPER }", "kernel is hopper"},
      {Plugin("context_fmha_type: 2") + "execution { kernel: KERNEL_UNFUSED }", "is unfused"},
      {Plugin("type_id: 7"), "plugin_config.type_id is 7"},
      {Plugin("do_relative_attention: true"), "do_relative_attention is true"},
      {Plugin("do_relative_attention: false") + Bias("4,10,10"), "do_relative_attention is false"},
      {Plugin("max_distance: 64") + Options("max_distance: 32"), "max_distance is 64"},
      {Plugin("remove_padding: false"), "remove_padding is false, but the tensors are packed"},
      {Padded() + "plugin_config { remove_padding: true }", "remove_padding is true"},
      {Plugin("sage_attn_q_block_size: -1"), "sage_attn_q_block_size is -1"},
      {Plugin("sage_attn_k_block_size: -2"), "sage_attn_k_block_size is -2"},
      {Plugin("sage_attn_v_block_size: -3"), "sage_attn_v_block_size is -3"},
      {Plugin("sage_attn: true sage_attn_q_block_size: 64"), "sage_attn_k_block_size is 0"},
      {Plugin("sage_attn: false") + "execution { sage {} }", "is false, but sage is auto"},
      {Plugin("sage_attn: true") + "execution { sage { q_block: 1 k_block: 2 v_block: 3 } }",
       "mean auto, but sage is 1,2,3"},
      {Plugin("cp_size: 0"), "plugin_config.cp_size is 0"},
      {Plugin("cp_size: 8"), "plugin_config.cp_size is 8"},
      {Plugin("cp_size: 2") + "execution { cp_size: 3 }", "cp_size is 2, but cp_size is 3"},
      {Plugin("cp_size: 2 cp_rank: 2"), "plugin_config.cp_rank is 2"},
      {Plugin("cp_group: [0, 4]"), "cp_group[1] is 4"},
      {Plugin("cp_group: [1, 1]"), "cp_group[1] is 1"},
      {Plugin("cp_size: 3 cp_group: [0, 1]"), "cp_group has 2 ranks, but cp_size is 3"},
  });
}

TEST(ParseAttend, TakesAllFifteenPluginFields) {
  ASSERT_OK_AND_ASSIGN(
      const AttendJob job,
      Parse(T("qkv", "2,5,96") + Bias("4,32") +
            "plugin_config { num_heads: 4 head_size: 8 q_scaling: 0.5 context_fmha_type: 0 "
            "type_id: 1 do_relative_attention: true max_distance: 128 remove_padding: false "
            "sage_attn: true sage_attn_q_block_size: 64 sage_attn_k_block_size: 64 "
            "sage_attn_v_block_size: 256 cp_size: 2 cp_rank: 1 cp_group: [3, 1] }"));
  EXPECT_EQ(job.spec->q_scaling, 0.5);
  EXPECT_EQ(job.spec->bucketed_bias->max_distance, 128);
  EXPECT_THAT(job.spec->lengths, ElementsAre(5, 5));
  EXPECT_EQ(job.execution.kernel(), v1::KERNEL_UNFUSED);
  EXPECT_THAT(job.cp_group, ElementsAre(3, 1));
  EXPECT_EQ(job.execution.sage().ShortDebugString(), "q_block: 64 k_block: 64 v_block: 256");
  EXPECT_THAT(job.results.tensors(0).shape(), ElementsAre(2, 5, 32));
  EXPECT_THAT(job.results.tensors(1).shape(), ElementsAre(2, 5, 4));
}

TEST(ParseAttend, IgnoresThePluginsMaxDistanceWithoutRelativeAttention) {
  EXPECT_OK(Parse(Plugin("do_relative_attention: false max_distance: 128")));
}

TEST(ParseAttend, TakesAllOfKsRowsByDefault) {
  ASSERT_OK_AND_ASSIGN(const AttendJob job, Parse(Qkv("10,4,8", "7,2,8", "7,2,16")));
  EXPECT_THAT(job.spec->kv_lengths, ElementsAre(7));
  EXPECT_THAT(job.results.tensors(0).shape(), ElementsAre(10, 4, 16));
}

TEST(ParseEncode, NamesTheFieldAndTheValue) {
  const auto model = FromText<v1::Model>("vocab_size: 50 max_tokens: 3 embedding_width: 8");
  for (const auto& [request, message] : std::vector<Refusal>{
           {"", "the number of sequences is 0"},
           {"sequences { ids: [1] } sequences {}", "sequences[1] has 0 tokens"},
           {"sequences { ids: [1, 2, 3, 4] }", "has 4 tokens, but the model's limit is 3"},
           {"sequences { ids: [1, 50] }", "sequences[0].ids[1] is 50"},
           {"sequences { ids: [-1] }", "sequences[0].ids[0] is -1"},
           {"sequences { ids: [1] } dimensions: 9", "dimensions is 9"},
           {"sequences { ids: [1] } dimensions: -1", "dimensions is -1"},
           {"sequences { ids: [1] } dimensions: 2 pooling: POOLING_NONE", "dimensions is 2"},
           {"sequences { ids: [1] spans { end: 1 } } pooling: POOLING_NONE", "[0] has spans"},
           {"sequences { ids: [1] spans { end: 1 } spans { end: 2 } }", "spans[1] is [0, 2)"},
           {"sequences { ids: [1] spans { begin: 1 end: 1 } }", "spans[0] is [1, 1)"},
           {"sequences { ids: [1] spans { begin: -1 end: 1 } }", "spans[0] is [-1, 1)"},
           {"sequences { ids: [1] } execution { sage { v_block: -1 } }", "sage.v_block is -1"},
           {"sequences { ids: [1] } pooling: 99", "pooling is 99"},
           {"sequences { ids: [1] } execution { cp_size: 9 }", "cp_size is 9"}}) {
    const auto lengths = ParseEncode(FromText<v1::EncodeRequest>(request), model, kRanks);
    EXPECT_TRUE(test::FailsWith(lengths, kInvalid, message)) << request;
  }
}

TEST(CutIntoBatches, PacksShortSequencesAndLeavesLongOnesAlone) {
  const std::vector<Batch> batches = CutIntoBatches(std::vector<int64_t>{4, 6, 25, 3, 3}, 10);
  ASSERT_EQ(batches.size(), 3);
  EXPECT_THAT(batches[0].lengths, ElementsAre(4, 6));
  EXPECT_THAT(batches[1].lengths, ElementsAre(25));
  EXPECT_EQ(batches[2].first_sequence, 3);
  EXPECT_EQ(batches[2].first_token, 35);
}

TEST(RowOwners, FollowsZigzagAndPadding) {
  const internal::Layout zigzag = {{1, 2}, internal::TokenOrder::kZigzag};
  using R = coordinator::Run;
  EXPECT_THAT(RowOwners(std::vector<int64_t>{8, 0}, 9, zigzag),
              ElementsAre(R{0, 2}, R{1, 4}, R{0, 2}, R{kPadding, 10}));
}

TEST(CheckFootprint, CountsWhatParsingWouldAllocate) {
  v1::EncodeRequest request;
  for (const int id : {1, 300, 70'000}) request.add_sequences()->add_ids(id);
  request.mutable_execution()->set_cp_size(2);
  const auto check = [&](const std::string& more, const Footprint& limit) {
    return CheckFootprint(request.SerializeAsString() + more, *request.GetDescriptor(), limit);
  };
  const auto invalid = absl::StatusCode::kInvalidArgument;
  EXPECT_OK(check("", {.parts = 4, .numbers = 4}));
  EXPECT_TRUE(test::FailsWith(check("", {.parts = 3}), invalid, "holds 4 nested"));
  EXPECT_TRUE(test::FailsWith(check("", {.numbers = 3}), invalid, "4 numbers, but the limit is 3"));
  EXPECT_TRUE(test::FailsWith(check("\x78\x01", {.parts = 4}), invalid, "holds 5"));  // Unknown.
  EXPECT_TRUE(test::FailsWith(check("\x0A\x05", {}), invalid, "not a valid"));        // Cut off.
}

TEST(CheckMetricsExposure, KeepsATokenThatTlsProtectsOffTheNetwork) {
  const daemon::Address open = {"0.0.0.0", 9090};
  EXPECT_OK(CheckMetricsExposure({"127.0.0.1", 9090}, {}));
  EXPECT_FALSE(CheckMetricsExposure(open, {}).ok());
  Access access = {.client_token = "a", .metrics_token = "a"};
  EXPECT_OK(CheckMetricsExposure(open, access));
  access.certificate = "PEM";
  EXPECT_FALSE(CheckMetricsExposure(open, access).ok());
  access.metrics_token = "b";
  EXPECT_OK(CheckMetricsExposure(open, access));
}

TEST(ParseBench, TakesExactlyTheNamedRanks) {
  const auto parse = [](const std::string& text) {
    return ParseBench(FromText<internal::BenchRequest>("links {} " + text), nullptr, kRanks);
  };
  ASSERT_OK_AND_ASSIGN(const Job job, parse("ranks: [3, 1]"));
  EXPECT_THAT(job.cp_group, ElementsAre(3, 1));
  EXPECT_EQ(job.execution.cp_size(), 2);
  EXPECT_TRUE(test::FailsWith(parse("ranks: [0, 4]"), kInvalid, "ranks[1] is 4"));
  EXPECT_TRUE(test::FailsWith(parse("ranks: [2, 2]"), kInvalid, "ranks[1] repeats rank 2"));
  EXPECT_TRUE(test::FailsWith(parse("ranks: 0 execution { cp_size: 2 }"), kInvalid, "cp_size"));
  EXPECT_TRUE(test::FailsWith(parse("seconds: 1"), kInvalid, "seconds is 1"));
}

TEST(CheckExposure, NeedsCredentialsBeyondLoopback) {
  for (const char* host : {"127.0.0.1", "127.0.0.2", "localhost", "::1"}) {
    EXPECT_OK(CheckExposure({host, 1}, {}));
  }
  for (const char* host : {"0.0.0.0", "::", "127.invalid"}) {
    EXPECT_TRUE(test::FailsWith(CheckExposure({host, 1}, {}), kInvalid, "--insecure"));
    EXPECT_TRUE(test::FailsWith(CheckExposure({host, 1}, {.worker_token = "w"}), kInvalid));
    EXPECT_OK(CheckExposure({host, 1}, {.client_token = "secret"}));
    EXPECT_OK(CheckExposure({host, 1}, {.client_authority = "pem"}));
  }
}

}  // namespace
}  // namespace ringattn::coordinator
