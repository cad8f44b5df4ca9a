// Request validation, and the arithmetic that a valid request then reaches. An input is tried as
// each kind of request, in protobuf's text format or else its binary one.
#include <algorithm>
#include <memory>
#include <numeric>
#include <string>
#include <vector>

#include "coordinator/jobs/prefixed_batch.h"
#include "coordinator/jobs/row_owners.h"
#include "coordinator/jobs/transfer_plan.h"
#include "coordinator/requests/attend_request.h"
#include "coordinator/requests/bench_request.h"
#include "coordinator/requests/context_request.h"
#include "coordinator/requests/encode_request.h"
#include "coordinator/requests/footprint.h"
#include "coordinator/requests/kserve_request.h"
#include "coordinator/requests/request_limits.h"
#include "coordinator/scheduling/cost.h"
#include "coordinator/scheduling/memory.h"
#include "coordinator/scheduling/precision.h"
#include "google/protobuf/text_format.h"
#include "ringattn/plan/context_plan.h"
#include "tests/fuzz/fuzz.h"

namespace ringattn::coordinator {
namespace {

using internal::ValidSpec;
using test::Require;
using test::Taken;

constexpr int kRanks = 4;

template <typename Request>
void Try(const std::string& input, void (*check)(const Request&)) {
  const google::protobuf::LogSilencer quiet;
  Request request;
  if (google::protobuf::TextFormat::ParseFromString(input, &request)) {
    Require(CheckFootprint(request.SerializeAsString(), *Request::descriptor()).ok(),
            "a small request has a small footprint");
    check(request);
  } else if (Taken(CheckFootprint(input, *Request::descriptor())) &&
             request.ParseFromString(input)) {
    check(request);
  }
}

// Every sequence costs time, and a few bytes can name 2^18 of them.
bool IsQuick(const ValidSpec& spec) { return spec->lengths.size() <= 64; }

// The job as it would run on ranks that have 8-bit attention.
void CheckPrecision(const ValidSpec& exact, const v1::Execution& execution,
                    const internal::Layout& layout) {
  const Precision precision(exact, execution, KernelKind::kHopper);
  v1::Report report;
  precision.Report(report);
  const bool quantised = precision.spec()->sage.has_value();
  Require(report.precision() == (quantised ? "sage" : "exact"), "the report says what runs");
  Require(execution.has_sage() == (quantised || !report.notes().empty()),
          "8 bits run, or a note says why not, if and only if they are asked for");
  Require(MemoryOf({exact}, precision.spec(), layout, DeviceKind::kCuda).bytes > 0,
          "a job needs memory");
}

void CheckJob(const AttendJob& job) {
  if (!IsQuick(job.spec)) return;
  for (const InputTensor& input : job.inputs) Require(input.bytes >= 0, "sizes are not negative");
  const std::vector<int64_t>& lengths = job.spec->lengths;
  for (const Strategy strategy : {Strategy::kRing, Strategy::kHybrid}) {
    const internal::Layout layout = internal::ChooseLayout(job.spec, kRanks, strategy);
    CheckPrecision(job.spec, job.execution, layout);
    int64_t rows = 0;
    for (const Run& run : RowOwners(lengths, job.padded_queries, layout)) {
      if (run.rank != kPadding) rows += run.count;
    }
    Require(rows == std::reduce(lengths.begin(), lengths.end()), "every row has a rank");
    const auto keys =
        RowOwners(job.spec->kv_lengths, job.padded_keys, layout, internal::Side::kKey);
    const int planned = PlanTransfers(job, keys, layout).ranks_size();
    Require(planned == 0 || planned == kRanks, "a plan has all ranks or none");
  }
}

void CheckAttend(const v1::AttendHeader& header) {
  const absl::StatusOr<AttendJob> job = ParseAttend(header, kRanks);
  if (Taken(job.status())) CheckJob(*job);
}

// Causal, with a window in one of its layers.
std::shared_ptr<const internal::ServedModel> TinyModel() {
  auto served = std::make_shared<internal::ServedModel>();
  Require(google::protobuf::TextFormat::ParseFromString(
              R"(description { vocab_size: 100 max_tokens: 16 width: 8 embedding_width: 4
                               pooling: POOLING_MEAN token_types: 2 labels: "a" layers: 3 }
                 layers: 3 flops_per_token: 1000 bytes_per_token: 100
                 layer_kinds { layers: 2 attention { dtype: DTYPE_F32 heads: 2 head_size: 4
                                                     q_scaling: 1 causal: true } }
                 layer_kinds { layers: 1 attention { dtype: DTYPE_F32 heads: 2 head_size: 4
                                                     q_scaling: 1 causal: true
                                                     window { left: 3 } } })",
              served.get()),
          "the model's description parses");
  return served;
}

void CheckPrefixed(const v1::EncodeRequest& request, const std::vector<int64_t>& lengths,
                   const std::shared_ptr<const internal::ServedModel>& model) {
  if (request.prefix_ids().empty() || !Taken(CheckPrefix(request, lengths, *model))) return;
  for (const int id : request.prefix_ids()) {
    Require(id >= 0 && id < 100, "a prefix's ids are in the vocabulary");
  }
  Require(request.prefix_ids_size() + std::ranges::max(lengths) <= 16,
          "a prefix and an input are within the limit together");
  absl::StatusOr<Job> job = EncodeJob(model, {request.prefix_ids_size()}, request.execution());
  Require(job.ok(), "a valid prefix makes a job");
  job->extent = ExtentOf(request, model->description());
  job->followers = {.lengths = lengths,
                    .position = request.prefix_ids_size() - CountLeadTokens(request)};
  const internal::Layout layout = internal::ChooseLayout(job->spec, kRanks, Strategy::kRing);
  Require(MemoryOf(*job, job->spec, layout, DeviceKind::kCuda).bytes > 0, "a job needs memory");
  Require(CostOf(*job).flops > 0, "a job takes time");
}

void CheckEncode(const v1::EncodeRequest& request) {
  static const auto served = TinyModel();
  const v1::Model& model = served->description();
  const absl::StatusOr<std::vector<int64_t>> lengths = ParseEncode(request, model, kRanks);
  if (!Taken(lengths.status())) return;
  for (const v1::Sequence& sequence : request.sequences()) {
    for (const int id : sequence.ids()) Require(id >= 0 && id < 100, "ids are in the vocabulary");
    for (const v1::Span& span : sequence.spans()) {
      Require(0 <= span.begin() && span.begin() < span.end() && span.end() <= sequence.ids_size(),
              "a span lies within its sequence");
    }
  }
  const int width = VectorWidth(request, model);
  Require(width > 0 && width <= CountStates(request) * model.width(), "a vector fits the model");
  for (const int layer : LayersOf(request, model)) {
    Require(layer >= 0 && layer <= model.layers(), "the model has each layer");
  }
  size_t sequences = 0;
  for (const Batch& batch : CutIntoBatches(*lengths, 10)) sequences += batch.lengths.size();
  Require(sequences == lengths->size(), "every sequence has a batch");

  const absl::StatusOr<ValidSpec> spec =
      ValidSpec::From({.dtype = DType::kBF16, .heads = 2, .head_size = 128, .lengths = *lengths});
  Require(spec.ok(), "valid sequences make a valid spec");
  if (!IsQuick(*spec)) return;
  CheckPrecision(*spec, request.execution(),
                 internal::ChooseLayout(*spec, kRanks, Strategy::kRing));
  CheckPrefixed(request, *lengths, served);
}

void CheckBench(const internal::BenchRequest& bench) {
  if (bench.attend().has_density() && bench.attend().tokens() * 1.0 * bench.attend().heads() *
                                              std::max(bench.attend().ring_share(), 1) >
                                          1 << 16)
    return;  // Slow to draw.
  const absl::StatusOr<ValidSpec> spec = BenchSpec(bench.attend());
  if (!Taken(spec.status()) || !Taken(CheckExecution(bench.execution(), kRanks))) return;
  CheckPrecision(*spec, bench.execution(), internal::ChooseLayout(*spec, kRanks, Strategy::kRing));
}

void CheckCreateContext(const v1::CreateContextRequest& request) {
  const absl::StatusOr<ValidSpec> shape = ParseContextShape(request);
  if (!Taken(shape.status())) return;
  const internal::Paging paging(request.max_tokens(), kRanks);
  int64_t rows = 0;
  for (int rank = 0; rank < kRanks; ++rank) rows += paging.RowsOn(rank, request.max_tokens());
  Require(rows == request.max_tokens(), "every token of a context has a rank");
}

void CheckContextCall(const v1::ContextHeader& header) {
  constexpr int64_t kMaxTokens = 5000, kTokens = 3000;
  static const ValidSpec shape = *ValidSpec::From({.dtype = DType::kF16,
                                                   .heads = 2,
                                                   .head_size = 8,
                                                   .v_head_size = 16,
                                                   .lengths = {0},
                                                   .kv_lengths = {kMaxTokens}});
  const auto fits = [&](const ValidSpec& spec) {
    return spec->dtype == shape->dtype && spec->kv_heads == shape->kv_heads &&
           spec->head_size == shape->head_size && spec->v_head_size == shape->v_head_size &&
           spec->lengths.size() == 1;
  };
  if (const auto job = ParseContextAppend(header, shape, kTokens); Taken(job.status())) {
    const int64_t begin = header.has_position() ? header.position() : kTokens;
    Require(fits(job->spec), "new keys are like the context's");
    Require(begin >= 0 && begin <= kTokens && begin + job->spec->kv_lengths[0] <= kMaxTokens,
            "an append leaves no gap, and fits");
  }
  if (const auto job = ParseContextAttend(header, shape, kTokens); Taken(job.status())) {
    Require(fits(job->spec) && job->spec->kv_lengths[0] == kTokens, "queries meet the context");
    for (const DeviceKind device : {DeviceKind::kCpu, DeviceKind::kCuda}) {
      Require(
          internal::ContextExecutorBytes(
              job->spec, internal::PlanContext(job->spec, {kMaxTokens, kRanks}, 0), device) >= 0,
          "a workspace is not negative");
    }
  }
}

void CheckInference(const inference::ModelInferRequest& request) {
  if (const auto attention = ParseAttentionInference(request); Taken(attention.status())) {
    if (const auto job = ParseAttend(attention->header, kRanks); Taken(job.status())) {
      for (const InputTensor& input : job->inputs) {
        Require(std::ssize(attention->bytes.at(input.name)) == input.bytes,
                "a tensor has the bytes that its shape needs");
      }
      CheckJob(*job);
    }
  }
  if (const auto encoder = ParseEncoderInference(request); Taken(encoder.status())) {
    for (int row = 0; row < encoder->request.sequences_size(); ++row) {
      const int64_t column = encoder->first_rows.at(row) - row * encoder->length;
      Require(column >= 0 && column + encoder->request.sequences(row).ids_size() <= encoder->length,
              "a sequence lies within its row");
    }
    CheckEncode(encoder->request);
  }
}

}  // namespace
}  // namespace ringattn::coordinator

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  namespace coordinator = ringattn::coordinator;
  const std::string input(data, data + size);
  coordinator::Try(input, coordinator::CheckAttend);
  coordinator::Try(input, coordinator::CheckEncode);
  coordinator::Try(input, coordinator::CheckBench);
  coordinator::Try(input, coordinator::CheckCreateContext);
  coordinator::Try(input, coordinator::CheckContextCall);
  coordinator::Try(input, coordinator::CheckInference);
  return 0;
}
