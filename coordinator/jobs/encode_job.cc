#include <algorithm>
#include <atomic>
#include <cstring>
#include <numeric>
#include <set>
#include <thread>

#include "absl/time/clock.h"
#include "base/status_macros.h"
#include "coordinator/jobs/batch_runner.h"
#include "coordinator/jobs/jobs.h"
#include "coordinator/jobs/row_owners.h"
#include "coordinator/requests/encode_request.h"
#include "daemon/wire.h"

namespace ringattn::coordinator {
namespace {

// The widest batch speaks for the call. Times add up over batches, even if they overlapped.
v1::Report MergeReports(const std::vector<v1::Report>& reports) {
  v1::Report merged = *std::ranges::max_element(reports, {}, &v1::Report::cp_size);
  if (reports.size() == 1) return merged;
  std::set<int> ranks;
  std::set<std::string> notes;
  v1::Timings sum;
  for (const v1::Report& report : reports) {
    ranks.insert(report.ranks().begin(), report.ranks().end());
    notes.insert(report.notes().begin(), report.notes().end());
    if (report.cp_size() != merged.cp_size())
      notes.insert("cp_size: some batches used fewer ranks");
    if (report.precision() != merged.precision()) {  // The ranks changed between them.
      merged.set_precision("sage");
      notes.insert("precision: some batches were exact");
    }
    sum.set_queue_ms(sum.queue_ms() + report.timings().queue_ms());
    sum.set_upload_ms(sum.upload_ms() + report.timings().upload_ms());
    sum.set_compute_ms(sum.compute_ms() + report.timings().compute_ms());
    sum.set_download_ms(sum.download_ms() + report.timings().download_ms());
  }
  merged.mutable_ranks()->Assign(ranks.begin(), ranks.end());
  merged.mutable_notes()->Assign(notes.begin(), notes.end());
  *merged.mutable_timings() = sum;
  return merged;
}

// Sends the vectors from `first` up to `end`. `read` appends their next bytes.
absl::Status SendVectors(int64_t first, int64_t end, int width,
                         const std::function<absl::Status(int64_t, std::string&)>& read,
                         const Writer<v1::EncodeResponse>& write) {
  const int64_t row_bytes = width * SizeOf(DType::kF32);
  const int64_t stride = std::max<int64_t>(daemon::kChunkBytes / row_bytes, 1);
  for (; first < end; first += stride) {
    const int64_t rows = std::min(stride, end - first);
    std::string bytes;
    RETURN_IF_ERROR(read(rows * row_bytes, bytes));
    v1::EncodeResponse response;
    v1::Embeddings& embeddings = *response.mutable_embeddings();
    embeddings.set_first_vector(first);
    embeddings.set_width(width);
    embeddings.mutable_values()->Resize(static_cast<int>(rows * width), 0);
    std::memcpy(embeddings.mutable_values()->mutable_data(), bytes.data(), bytes.size());
    RETURN_IF_ERROR(write(response));
  }
  return absl::OkStatus();
}

// Runs calls as one batch, for as long as any of them waits. Their vectors are kept for their own
// threads to send, so that a slow client holds up no other.
void RunTogether(Cluster& cluster, const internal::ServedModel& model,
                 std::span<ShortCall* const> calls) {
  const v1::EncodeRequest& options = calls.front()->request;
  const int64_t row_bytes = VectorWidth(options, model.description()) * SizeOf(DType::kF32);
  std::vector<const v1::Sequence*> sequences;
  for (const ShortCall* call : calls) {
    for (const v1::Sequence& sequence : call->request.sequences()) sequences.push_back(&sequence);
  }
  const auto cancelled = [&] {
    const auto waits = [](const ShortCall* call) { return call->cancelled().ok(); };
    return std::ranges::any_of(calls, waits) ? absl::OkStatus() : calls.front()->cancelled();
  };
  const auto collect = [&](Attempt& attempt) {
    for (ShortCall* call : calls) {
      call->vectors.clear();
      RETURN_IF_ERROR(attempt.Read(0, CountVectors(call->request) * row_bytes, call->vectors));
    }
    return absl::OkStatus();
  };
  const absl::StatusOr<v1::Report> report =
      RunBatch(cluster, {.job = calls.front()->job,
                         .model = model,
                         .options = options,
                         .sequences = sequences,
                         .brief = true,
                         .cancelled = cancelled,
                         .progress = [](int, int) { return absl::OkStatus(); },
                         .collect = collect});
  if (report.ok() || absl::IsUnavailable(report.status()) || calls.size() == 1 ||
      !cancelled().ok()) {
    for (ShortCall* call : calls) call->report = report;
    return;
  }
  // One call's input may be at fault, or the batch's size. Halving finds out.
  RunTogether(cluster, model, calls.first(calls.size() / 2));
  RunTogether(cluster, model, calls.subspan(calls.size() / 2));
}

// In a long queue, a call may not yet have noticed that its client is gone.
void RunWanted(Cluster& cluster, const internal::ServedModel& model,
               std::span<ShortCall* const> calls) {
  std::vector<ShortCall*> wanted;
  for (ShortCall* call : calls) {
    if (const absl::Status status = call->cancelled(); status.ok()) {
      wanted.push_back(call);
    } else {
      call->report = status;
    }
  }
  if (!wanted.empty()) RunTogether(cluster, model, wanted);
}

absl::StatusOr<v1::Report> RunShortCall(Cluster& cluster, const internal::ServedModel& model,
                                        ShortCall call, const BatchLimits& limits,
                                        const Writer<v1::EncodeResponse>& write) {
  const absl::Time start = absl::Now();
  RETURN_IF_ERROR(
      cluster.batcher.Join(call, limits, [&](auto calls) { RunWanted(cluster, model, calls); }));
  ASSIGN_OR_RETURN(v1::Report report, std::move(call.report));
  v1::Timings& timings = *report.mutable_timings();
  timings.set_queue_ms(absl::ToDoubleMilliseconds(absl::Now() - start) - timings.upload_ms() -
                       timings.compute_ms() - timings.download_ms());
  int64_t sent = 0;
  const auto read = [&](int64_t bytes, std::string& to) {
    to.append(call.vectors, std::exchange(sent, sent + bytes), bytes);
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(SendVectors(0, CountVectors(call.request),
                              VectorWidth(call.request, model.description()), read, write));
  return report;
}

// Runs a request in batches of its own, several at a time.
class EncodeJob {
 public:
  EncodeJob(Cluster& cluster, const std::string& id, const internal::ServedModel& model,
            const v1::EncodeRequest& request, const Writer<v1::EncodeResponse>& write,
            const CancelCheck& cancelled)
      : cluster_(cluster),
        id_(id),
        model_(model),
        request_(request),
        write_(write),
        cancelled_(cancelled) {
    for (const v1::Sequence& sequence : request.sequences()) {
      first_vectors_.push_back(first_vectors_.back() + CountVectors(sequence));
    }
  }

  absl::StatusOr<v1::Report> Run(const std::vector<int64_t>& lengths, DeviceKind device) {
    const int ranks = cluster_.membership.expected_ranks();
    const int cp_size = request_.execution().cp_size();
    const int group = std::max(cp_size, 1);
    tokens_ = std::reduce(lengths.begin(), lengths.end());
    const int64_t batch_tokens = group * BatchTokensPerRank(tokens_, device, ranks);
    const std::vector<Batch> batches = CutIntoBatches(lengths, batch_tokens);

    std::atomic<size_t> next = 0;
    const auto work = [&] {
      for (size_t index = next++; index < batches.size() && Wanted().ok(); index = next++) {
        const absl::Status status = RunOwnBatch(batches[index]);
        const absl::MutexLock lock(&mutex_);
        status_.Update(status);
      }
    };
    {
      // Two batches a group, so that one computes while the other comes or goes.
      std::vector<std::jthread> helpers;
      const size_t lanes = std::min<size_t>(batches.size(), 2 * ranks / group);
      while (helpers.size() + 1 < lanes) helpers.emplace_back(work);
      work();
    }
    RETURN_IF_ERROR(Wanted());
    const absl::MutexLock lock(&mutex_);
    return MergeReports(reports_);
  }

 private:
  absl::Status Wanted() {
    RETURN_IF_ERROR(cancelled_());
    const absl::MutexLock lock(&mutex_);
    return status_;
  }

  absl::Status Write(const v1::EncodeResponse& response) {
    const absl::MutexLock lock(&write_mutex_);
    return write_(response);
  }

  absl::Status AddProgress(int64_t tokens) {
    const absl::MutexLock lock(&write_mutex_);
    v1::EncodeResponse response;
    response.mutable_progress()->set_done(tokens_done_ += tokens);
    response.mutable_progress()->set_total(tokens_);
    return write_(response);
  }

  absl::Status RunOwnBatch(const Batch& batch) {
    const int64_t size = std::reduce(batch.lengths.begin(), batch.lengths.end());
    int64_t counted = 0;
    const auto progress = [&](int done, int slices) {
      const int64_t tokens = std::max(counted, size * done / slices);
      return AddProgress(tokens - std::exchange(counted, tokens));
    };
    const auto collect = [&](Attempt& attempt) {
      return request_.pooling() == v1::POOLING_NONE ? SendHidden(batch, attempt)
                                                    : SendEmbeddings(batch, attempt);
    };
    absl::StatusOr<v1::Report> report = RunBatch(
        cluster_,
        {.job = id_,
         .model = model_,
         .options = request_,
         .sequences = {request_.sequences().data() + batch.first_sequence, batch.lengths.size()},
         .cancelled = [this] { return Wanted(); },
         .progress = progress,
         .collect = collect});
    if (absl::IsResourceExhausted(report.status()) && counted == 0 && batch.lengths.size() > 1) {
      return RunInParts(batch, size / 2);
    }
    if (absl::IsOutOfRange(report.status())) {  // Not finite.
      if (batch.lengths.size() == 1) {
        return absl::OutOfRangeError(
            absl::StrCat("sequence ", batch.first_sequence, ": ", report.status().message()));
      }
      RETURN_IF_ERROR(AddProgress(-counted));
      return RunInParts(batch, size / 2);
    }
    RETURN_IF_ERROR(report.status());
    const absl::MutexLock lock(&mutex_);
    reports_.push_back(*std::move(report));
    return absl::OkStatus();
  }

  // For a batch that no rank has room for, or to find the sequence that spoils one.
  absl::Status RunInParts(const Batch& batch, int64_t part_tokens) {
    for (Batch& part : CutIntoBatches(batch.lengths, part_tokens)) {
      part.first_sequence += batch.first_sequence;
      part.first_token += batch.first_token;
      RETURN_IF_ERROR(RunOwnBatch(part));
    }
    return absl::OkStatus();
  }

  absl::Status SendEmbeddings(const Batch& batch, Attempt& attempt) {
    return SendVectors(
        first_vectors_[batch.first_sequence],
        first_vectors_[batch.first_sequence + batch.lengths.size()],
        VectorWidth(request_, model_.description()),
        [&](int64_t bytes, std::string& to) { return attempt.Read(0, bytes, to); },
        [&](const v1::EncodeResponse& response) { return Write(response); });
  }

  absl::Status SendHidden(const Batch& batch, Attempt& attempt) {
    const int width = model_.description().width();
    const int64_t row_bytes = width * SizeOf(DType::kF32);
    const int64_t limit = std::max<int64_t>(daemon::kChunkBytes / row_bytes, 1) * row_bytes;
    v1::EncodeResponse response;
    v1::HiddenRows& hidden = *response.mutable_hidden();
    hidden.set_first_token(batch.first_token);
    hidden.set_width(width);
    std::string& data = *hidden.mutable_data();
    for (OwnerCursor route(RowOwners(batch.lengths, 0, attempt.layout()), row_bytes); !route.done();) {
      const coordinator::Run run = route.Take(limit - std::ssize(data));
      RETURN_IF_ERROR(attempt.Read(run.rank, run.count, data));
      if (std::ssize(data) < limit && !route.done()) continue;
      RETURN_IF_ERROR(Write(response));
      hidden.set_first_token(hidden.first_token() + std::ssize(data) / row_bytes);
      data.clear();
    }
    return absl::OkStatus();
  }

  Cluster& cluster_;
  const std::string& id_;
  const internal::ServedModel& model_;
  const v1::EncodeRequest& request_;
  const Writer<v1::EncodeResponse>& write_;
  const CancelCheck& cancelled_;
  std::vector<int64_t> first_vectors_ = {0};  // Of each sequence, and then their number.
  int64_t tokens_ = 0;

  absl::Mutex write_mutex_;
  int64_t tokens_done_ ABSL_GUARDED_BY(write_mutex_) = 0;

  absl::Mutex mutex_;
  absl::Status status_ ABSL_GUARDED_BY(mutex_);
  std::vector<v1::Report> reports_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

absl::StatusOr<v1::Report> RunEncode(Cluster& cluster, const std::string& id,
                                     const v1::EncodeRequest& request,
                                     const Writer<v1::EncodeResponse>& write,
                                     const CancelCheck& cancelled) {
  ASSIGN_OR_RETURN(const auto model, cluster.membership.model());
  ASSIGN_OR_RETURN(const std::vector<int64_t> lengths,
                   ParseEncode(request, model->description(), cluster.membership.expected_ranks()));
  const DeviceKind device = cluster.membership.device();
  // A vector takes as much room in a result as a token does on a rank.
  const int64_t size = std::max(std::reduce(lengths.begin(), lengths.end()), CountVectors(request));
  const BatchLimits limits = {cluster.membership.expected_ranks(), SharedBatchTokens(device)};
  if (size <= limits.tokens / 2 && request.execution().cp_size() == 0 &&
      request.pooling() != v1::POOLING_NONE) {
    const std::string kind = absl::StrCat(absl::Hex(model.get()), " ", BatchKind(request));
    absl::StatusOr<v1::Report> report =
        RunShortCall(cluster, *model, {request, cancelled, kind, size, id}, limits, write);
    // With no room even for this call alone, it may still run in parts.
    if (!absl::IsResourceExhausted(report.status()) || lengths.size() == 1) return report;
  }
  return EncodeJob(cluster, id, *model, request, write, cancelled).Run(lengths, device);
}

}  // namespace ringattn::coordinator
