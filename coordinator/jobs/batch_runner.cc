#include "coordinator/jobs/batch_runner.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "base/status_macros.h"
#include "coordinator/requests/encode_request.h"
#include "daemon/log.h"
#include "daemon/wire.h"

namespace ringattn::coordinator {

internal::Task EncodeTaskOf(const EncodeBatch& batch, std::span<const TokenRange> shard) {
  internal::Task task;
  internal::EncodeTask& encode = *task.mutable_encode();
  encode.set_model_fingerprint(batch.model->description().fingerprint());
  encode.set_pooling(batch.options.pooling());
  encode.set_dimensions(batch.options.dimensions());
  encode.set_predict_next(batch.options.predict_next());
  for (const int layer : LayersOf(batch.options, batch.model->description()))
    encode.add_layers(layer);
  encode.mutable_ids()->Reserve(static_cast<int>(internal::CountRows(shard)));
  for (const TokenRange& range : shard) {
    const v1::Sequence& sequence = *batch.sequences[range.sequence];
    if (!sequence.token_types().empty()) {
      const auto types = sequence.token_types().begin() + range.position;
      encode.mutable_token_types()->Resize(encode.ids_size(), 0);
      encode.mutable_token_types()->Add(types, types + range.length);
    }
    const auto ids = sequence.ids().begin() + range.position;
    encode.mutable_ids()->Add(ids, ids + range.length);
    if (batch.options.pooling() == v1::POOLING_LOGPROBS) {
      encode.add_following_ids(ids + range.length == sequence.ids().end() ? -1 : ids[range.length]);
    }
  }
  if (!encode.token_types().empty()) encode.mutable_token_types()->Resize(encode.ids_size(), 0);
  if (std::ranges::none_of(batch.sequences, &v1::Sequence::spans_size)) return task;
  for (int index = 0; index < std::ssize(batch.sequences); ++index) {
    const v1::Sequence& sequence = *batch.sequences[index];
    const auto add_span = [&](int64_t begin, int64_t end) {
      internal::PooledSpan& span = *encode.add_spans();
      span.set_sequence(index);
      span.set_begin(begin);
      span.set_end(end);
    };
    for (const v1::Span& span : sequence.spans()) add_span(span.begin(), span.end());
    if (sequence.spans().empty()) add_span(0, sequence.ids_size());
  }
  return task;
}

namespace {

absl::StatusOr<v1::Report> RunOnce(const EncodeBatch& batch, const Job& job, Attempt& attempt) {
  for (int rank = 0; rank < attempt.size(); ++rank) {
    RETURN_IF_ERROR(attempt.Assign(
        rank, EncodeTaskOf(batch, internal::ShardOf(job.spec->lengths, attempt.layout(), rank))));
  }
  RETURN_IF_ERROR(attempt.Compute(batch.progress));
  RETURN_IF_ERROR(batch.collect(attempt));
  return attempt.Finish();
}

}  // namespace

absl::StatusOr<v1::Report> RunBatch(const Caller& caller, const EncodeBatch& batch) {
  std::vector<int64_t> lengths(batch.sequences.size());
  std::ranges::transform(batch.sequences, lengths.begin(), &v1::Sequence::ids_size);
  ASSIGN_OR_RETURN(Job job, EncodeJob(batch.model, std::move(lengths), batch.options.execution()));
  job.short_calls = batch.short_calls;
  job.extent = ExtentOf(batch.options, batch.model->description());
  for (int number = 1;; ++number) {
    ASSIGN_OR_RETURN(const auto attempt, Attempt::Start(caller, job));
    absl::StatusOr<v1::Report> report = RunOnce(batch, job, *attempt);
    if (!absl::IsUnavailable(report.status()) || number == caller.cluster.options.max_attempts) {
      return report;
    }
    daemon::Log("job ", caller.job_id, ": running a batch again");
  }
}

absl::Status ReadVectors(Attempt& attempt, int64_t first, int64_t end, int width,
                         const std::function<absl::Status(v1::EncodeResponse)>& take) {
  const int64_t stride = std::max<int64_t>(daemon::kChunkBytes / sizeof(float) / width, 1);
  for (; first < end; first += stride) {
    v1::EncodeResponse response;
    v1::Embeddings& embeddings = *response.mutable_embeddings();
    embeddings.set_first_vector(first);
    embeddings.set_width(width);
    auto& values = *embeddings.mutable_values();
    values.Resize(static_cast<int>(std::min(stride, end - first) * width), 0);
    RETURN_IF_ERROR(attempt.Read(
        0, {reinterpret_cast<char*>(values.mutable_data()), values.size() * sizeof(float)}));
    RETURN_IF_ERROR(take(std::move(response)));
  }
  return absl::OkStatus();
}

}  // namespace ringattn::coordinator
