// An Encode: a short one joins other calls' batch, and any other is cut into batches of its own.
#include <algorithm>
#include <array>
#include <atomic>
#include <numeric>
#include <thread>

#include "base/status_macros.h"
#include "coordinator/jobs/batch_runner.h"
#include "coordinator/jobs/jobs.h"
#include "coordinator/jobs/prefixed_batch.h"
#include "coordinator/jobs/report.h"
#include "coordinator/jobs/row_owners.h"
#include "coordinator/jobs/short_encode.h"
#include "coordinator/requests/encode_request.h"
#include "daemon/wire.h"
#include "ringattn/plan/context_plan.h"

namespace ringattn::coordinator {
namespace {

// A rank puts a token's log-probability first in the row of the token before it, and 0 in a
// sequence's last row. This moves each down a row, with `carried` going from one call to the next.
void ShiftLogprobs(std::span<char> rows, size_t row_bytes,
                   std::array<char, sizeof(float)>& carried) {
  for (size_t first = 0; first < rows.size(); first += row_bytes) {
    std::swap_ranges(carried.begin(), carried.end(), &rows[first]);
  }
}

std::string CopyKey(const std::string& key, size_t copy) { return absl::StrCat(copy, " ", key); }

// Takes the rows of each sequence's lead tokens out of a batch's, which come a piece at a time.
class LeadCutter {
 public:
  // `lengths` count the `lead` tokens too.
  LeadCutter(std::span<const int64_t> lengths, int lead) : lengths_(lengths), lead_(lead) {}

  void Cut(std::string& rows, size_t row_bytes) {
    if (lead_ == 0) return;
    std::string own;
    for (size_t first = 0; first < rows.size(); first += row_bytes) {
      if (row_ >= lead_) own.append(rows, first, row_bytes);
      if (++row_ < lengths_.front()) continue;
      row_ = 0;
      lengths_ = lengths_.subspan(1);
    }
    rows = std::move(own);
  }

 private:
  std::span<const int64_t> lengths_;  // From the current sequence on.
  const int lead_;
  int64_t row_ = 0;  // In that sequence.
};

// Runs a request's batches, several at a time.
class LongEncode {
 public:
  LongEncode(const Caller& caller, std::shared_ptr<const internal::ServedModel> model,
             const v1::EncodeRequest& request, const std::string& prefix_key,
             const Writer<v1::EncodeResponse>& write)
      : caller_(caller),
        model_(std::move(model)),
        request_(request),
        prefix_key_(prefix_key),
        write_(write) {
    for (const v1::Sequence& sequence : request.sequences()) {
      first_vectors_.push_back(first_vectors_.back() + CountVectors(sequence));
    }
  }

  absl::StatusOr<v1::Report> Run(const std::vector<int64_t>& lengths, DeviceKind device) {
    const int ranks = caller_.cluster.membership.expected_ranks();
    const int cp_size = request_.execution().cp_size();
    // Batches run on their prefix's ranks. If it needs only some, each such group gets a copy.
    const int useful = MostUsefulRanks({.tokens = request_.prefix_ids_size()}, device, ranks);
    const int group = cp_size > 0 ? cp_size : useful;
    const int groups = ranks / group;
    tokens_ = std::reduce(lengths.begin(), lengths.end());
    // After a prefix, every rank of a group holds all the batch's queries.
    const int64_t batch_tokens = has_prefix() ? BatchTokensPerRank(tokens_, device, groups)
                                              : group * BatchTokensPerRank(tokens_, device, ranks);
    // How a text is sharded depends on those before it in its batch.
    const bool alone = group > 1 && model_->description().batch_invariant();
    const std::vector<Batch> batches = CutIntoBatches(lengths, alone ? 1 : batch_tokens);

    std::atomic<size_t> next = 0;
    const auto run_batches = [&] {
      for (size_t index = next++; index < batches.size() && Wanted().ok(); index = next++) {
        const absl::Status status = RunOwnBatch(batches[index], index % groups);
        const absl::MutexLock lock(&mutex_);
        status_.Update(status);
      }
    };
    {
      // Two batches a group, so that one computes while the other comes or goes.
      std::vector<std::jthread> helpers;
      const size_t lanes = std::min<size_t>(batches.size(), 2 * ranks / group);
      while (helpers.size() + 1 < lanes) {
        const Lease place = caller_.cluster.scheduler.EnterIfSpare();
        if (place == nullptr) break;
        helpers.emplace_back([&run_batches, place] { run_batches(); });
      }
      run_batches();
    }
    RETURN_IF_ERROR(Wanted());
    const absl::MutexLock lock(&mutex_);
    return MergeReports(reports_);
  }

 private:
  bool has_prefix() const { return !request_.prefix_ids().empty(); }

  absl::Status Wanted() {
    RETURN_IF_ERROR(caller_.cancelled());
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

  // `copy` says which copy of a prefix the batch uses.
  absl::Status RunOwnBatch(const Batch& batch, size_t copy) {
    const int64_t size = std::reduce(batch.lengths.begin(), batch.lengths.end());
    int64_t counted = 0;
    const auto progress = [&](int done, int layers) {
      const int64_t tokens = std::max(counted, size * done / layers);
      return AddProgress(tokens - std::exchange(counted, tokens));
    };
    const auto collect = [&](Attempt& attempt) {
      return WantsTokenRows(request_) ? SendHidden(batch, attempt) : SendEmbeddings(batch, attempt);
    };
    const std::span sequences(request_.sequences().data() + batch.first_sequence,
                              batch.lengths.size());
    const Caller caller = caller_.Until([this] { return Wanted(); });
    const EncodeBatch whole = {model_,   request_, sequences, /*short_calls=*/false,
                               progress, collect};
    absl::StatusOr<v1::Report> report =
        has_prefix() ? RunPrefixedBatch(caller, whole, CopyKey(prefix_key_, copy))
                     : RunBatch(caller, whole);
    if (absl::IsResourceExhausted(report.status()) && counted == 0 && batch.lengths.size() > 1) {
      return RunInParts(batch, size / 2, copy);
    }
    if (absl::IsOutOfRange(report.status())) {  // Not finite.
      if (batch.lengths.size() == 1) {
        return absl::OutOfRangeError(
            absl::StrCat("sequence ", batch.first_sequence, ": ", report.status().message()));
      }
      RETURN_IF_ERROR(AddProgress(-counted));
      return RunInParts(batch, size / 2, copy);
    }
    RETURN_IF_ERROR(report.status());
    const absl::MutexLock lock(&mutex_);
    reports_.push_back(*std::move(report));
    return absl::OkStatus();
  }

  // For a batch that no rank has room for, or to find the sequence that spoils one.
  absl::Status RunInParts(const Batch& batch, int64_t part_tokens, size_t copy) {
    for (Batch& part : CutIntoBatches(batch.lengths, part_tokens)) {
      part.first_sequence += batch.first_sequence;
      part.first_token += batch.first_token;
      RETURN_IF_ERROR(RunOwnBatch(part, copy));
    }
    return absl::OkStatus();
  }

  absl::Status SendEmbeddings(const Batch& batch, Attempt& attempt) {
    return ReadVectors(attempt, first_vectors_[batch.first_sequence],
                       first_vectors_[batch.first_sequence + batch.lengths.size()],
                       VectorWidth(request_, model_->description()),
                       [&](const v1::EncodeResponse& response) { return Write(response); });
  }

  absl::Status SendHidden(const Batch& batch, Attempt& attempt) {
    const int width = VectorWidth(request_, model_->description());
    const int64_t row_bytes = width * SizeOf(DType::kF32);
    const int64_t limit = std::max<int64_t>(daemon::kChunkBytes / row_bytes, 1) * row_bytes;
    v1::EncodeResponse response;
    v1::HiddenRows& hidden = *response.mutable_hidden();
    hidden.set_first_token(batch.first_token);
    hidden.set_width(width);
    std::string& data = *hidden.mutable_data();
    std::array<char, sizeof(float)> carried = {};
    const int lead = CountLeadTokens(request_);
    std::vector<int64_t> lengths = batch.lengths;
    for (int64_t& length : lengths) length += lead;
    LeadCutter leads(lengths, lead);
    const internal::Layout layout =
        has_prefix() ? internal::FollowerLayout(lengths, attempt.size()) : attempt.layout();
    for (OwnerCursor owners(RowOwners(lengths, 0, layout), row_bytes); !owners.done();) {
      const coordinator::Run run = owners.Take(limit - std::ssize(data));
      data.resize(data.size() + run.count);
      RETURN_IF_ERROR(attempt.Read(run.rank, std::span(data).last(run.count)));
      if (std::ssize(data) < limit && !owners.done()) continue;
      if (request_.pooling() == v1::POOLING_LOGPROBS) ShiftLogprobs(data, row_bytes, carried);
      leads.Cut(data, row_bytes);
      RETURN_IF_ERROR(Write(response));
      hidden.set_first_token(hidden.first_token() + std::ssize(data) / row_bytes);
      data.clear();
    }
    return absl::OkStatus();
  }

  const Caller& caller_;
  const std::shared_ptr<const internal::ServedModel> model_;
  const v1::EncodeRequest& request_;
  const std::string& prefix_key_;
  const Writer<v1::EncodeResponse>& write_;
  std::vector<int64_t> first_vectors_ = {0};  // Of each sequence, and then their number.
  int64_t tokens_ = 0;

  absl::Mutex write_mutex_;
  int64_t tokens_done_ ABSL_GUARDED_BY(write_mutex_) = 0;

  absl::Mutex mutex_;
  absl::Status status_ ABSL_GUARDED_BY(mutex_);
  std::vector<v1::Report> reports_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

absl::StatusOr<v1::Report> RunEncode(const Caller& caller, const v1::EncodeRequest& request,
                                     const Writer<v1::EncodeResponse>& write) {
  const Membership& membership = caller.cluster.membership;
  ASSIGN_OR_RETURN(const auto model, membership.model());
  ASSIGN_OR_RETURN(const std::vector<int64_t> lengths,
                   ParseEncode(request, model->description(), membership.expected_ranks()));
  RETURN_IF_ERROR(CheckPrefix(request, lengths, *model));
  const int64_t prefix = request.prefix_ids_size();
  const std::string key = prefix > 0 ? PrefixKey(caller, model->description(), request) : "";
  const int64_t tokens = std::reduce(lengths.begin(), lengths.end());
  // A vector takes as much room in a result as a token does on a rank.
  const int64_t size = std::max(tokens, CountVectors(request) * CountStates(request));
  const bool is_short = size <= SharedBatchTokens(membership.device()) / 2 &&
                        request.execution().cp_size() == 0 && !WantsTokenRows(request) &&
                        prefix == 0;
  const Extent extent = ExtentOf(request, model->description());
  double flops = EncodeFlops(*model, lengths, extent, prefix);
  if (prefix > 0 && !caller.cluster.prefixes.Expects(CopyKey(key, 0))) {
    flops += PrefixFlops(*model, prefix, extent);
  }
  ASSIGN_OR_RETURN(const Lease accepted,
                   caller.cluster.backlog.Accept(
                       caller.requester, {Work::kModel, flops, request.execution().priority(),
                                          is_short, DepthOf(*model, extent)}));
  absl::StatusOr<v1::Report> report;
  if (is_short) report = RunShortEncode(caller, model, request, size, write);
  // With no room even for a short call alone, it may still run in parts.
  if (!is_short || (absl::IsResourceExhausted(report.status()) && lengths.size() > 1)) {
    report = LongEncode(caller, model, request, key, write).Run(lengths, membership.device());
  }
  if (!report.ok()) return report;
  caller.cluster.metrics.CountTokens("Encode", tokens);
  if (model->description().classifier() && !WantsScores(request) &&
      request.pooling() != v1::POOLING_LOGPROBS) {
    report->add_notes(
        "warning: the model is a reranker or classifier, and was not trained to give embeddings");
  }
  return report;
}

}  // namespace ringattn::coordinator
