#include "coordinator/jobs/prefixed_batch.h"

#include <openssl/sha.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "base/status_macros.h"
#include "coordinator/requests/encode_request.h"
#include "daemon/log.h"
#include "ringattn/plan/context_plan.h"

namespace ringattn::coordinator {
namespace {

class PrefixedBatch {
 public:
  PrefixedBatch(const Caller& caller, const EncodeBatch& batch, const std::string& key)
      : caller_(caller),
        prefixes_(caller.cluster.prefixes),
        batch_(batch),
        ids_(batch.options.prefix_ids()),
        key_(key),
        extent_(ExtentOf(batch.options, batch.model->description())),
        layers_(extent_.layers > 0 ? extent_.layers : batch.model->layers()) {
    followers_.position = ids_.size() - CountLeadTokens(batch.options);
    for (const v1::Sequence* sequence : batch.sequences) {
      followers_.lengths.push_back(sequence->ids_size());
    }
  }

  absl::StatusOr<v1::Report> Run() {
    int fewest_ranks = 1;
    const auto usable = [&](const HeldPrefix& held) {
      return held.intact() && held.layers >= layers_ && std::ssize(held.ranks) >= fewest_ranks;
    };
    for (int attempts = 0;;) {
      ASSIGN_OR_RETURN(Prefixes::Lookup lookup, prefixes_.Find(key_, usable, caller_.cancelled));
      absl::StatusOr<v1::Report> report = RunOnce(lookup);
      const std::optional<HeldPrefix>& held = lookup.held;
      if (held && absl::IsNotFound(report.status())) {
        prefixes_.Forget(held->id);
      } else if (held && absl::IsResourceExhausted(report.status()) &&
                 batch_.sequences.size() == 1) {  // It cannot be cut, but more ranks may take it.
        fewest_ranks = static_cast<int>(held->ranks.size()) + 1;
      } else if (absl::IsUnavailable(report.status()) &&
                 ++attempts < caller_.cluster.options.max_attempts) {
        daemon::Log("job ", caller_.job_id, ": running a batch again");
      } else {
        return report;
      }
    }
  }

 private:
  absl::StatusOr<Job> JobOf(const std::optional<HeldPrefix>& held) const {
    ASSIGN_OR_RETURN(Job job, EncodeJob(batch_.model, {ids_.size()}, batch_.options.execution()));
    job.extent = extent_;
    job.followers = followers_;
    if (!held) {
      job.followers->taken_ranks = prefixes_.TakenRanks();
      return job;
    }
    job.followers->found = held->layout;
    job.followers->found_layers = held->layers;
    job.cp_group = held->ranks;
    job.execution.set_cp_size(static_cast<int>(held->ranks.size()));
    return job;
  }

  internal::Task TaskOn(int rank, const Attempt& attempt, const std::string& id,
                        bool compute) const {
    const std::vector<int64_t>& lengths = followers_.lengths;
    internal::Task task = EncodeTaskOf(
        batch_, ShardOf(lengths, internal::FollowerLayout(lengths, attempt.size()), rank));
    internal::PrefixTask& prefix = *task.mutable_encode()->mutable_prefix();
    prefix.set_id(id);
    prefix.set_compute(compute);
    prefix.mutable_input_lengths()->Add(lengths.begin(), lengths.end());
    prefix.set_input_position(followers_.position);
    if (!compute) return task;
    const int64_t tokens = ids_.size();
    for (const TokenRange& range : ShardOf(std::span(&tokens, 1), attempt.layout(), rank)) {
      const auto first = ids_.begin() + range.position;
      prefix.mutable_ids()->Add(first, first + range.length);
    }
    return task;
  }

  // NOT_FOUND if a rank has evicted its part of the prefix, or has gone with it.
  absl::StatusOr<v1::Report> RunOnce(Prefixes::Lookup& lookup) {
    const std::optional<HeldPrefix>& held = lookup.held;
    ASSIGN_OR_RETURN(const Job job, JobOf(held));
    const auto given_up = [&] {
      RETURN_IF_ERROR(caller_.cancelled());
      return !held || held->intact() ? absl::OkStatus() : absl::NotFoundError("the prefix is lost");
    };
    ASSIGN_OR_RETURN(const auto attempt, Attempt::Start(caller_.Until(given_up), job));
    const std::string id = held ? held->id : caller_.cluster.NewId();
    for (int rank = 0; rank < attempt->size(); ++rank) {
      RETURN_IF_ERROR(attempt->Assign(rank, TaskOn(rank, *attempt, id, /*compute=*/!held)));
    }
    RETURN_IF_ERROR(attempt->Compute(batch_.progress));
    if (const Reservation& place = attempt->reservation(); !held) {
      prefixes_.Remember(key_, {id, place.epoch, place.ranks, attempt->layout(), layers_});
      lookup.computing.reset();
    }
    RETURN_IF_ERROR(batch_.collect(*attempt));
    return attempt->Finish();
  }

  const Caller& caller_;
  Prefixes& prefixes_;
  const EncodeBatch& batch_;
  const google::protobuf::RepeatedField<int32_t>& ids_;
  const std::string& key_;
  const Extent extent_;
  const int layers_;
  Followers followers_;
};

}  // namespace

std::string PrefixKey(const Caller& caller, const v1::Model& model,
                      const v1::EncodeRequest& request) {
  const auto ids = std::span(request.prefix_ids().data(), request.prefix_ids().size());
  std::string digest(SHA256_DIGEST_LENGTH, '\0');
  SHA256(reinterpret_cast<const unsigned char*>(ids.data()), ids.size_bytes(),
         reinterpret_cast<unsigned char*>(digest.data()));
  v1::Execution execution = request.execution();
  execution.clear_priority();
  return absl::StrCat(digest, model.fingerprint(), " ", caller.owner.size(), ":", caller.owner,
                      execution.SerializeAsString());
}

int CountLeadTokens(const v1::EncodeRequest& request) {
  return !request.prefix_ids().empty() && request.pooling() == v1::POOLING_LOGPROBS ? 1 : 0;
}

absl::StatusOr<v1::Report> RunPrefixedBatch(const Caller& caller, const EncodeBatch& batch,
                                            const std::string& key) {
  if (CountLeadTokens(batch.options) == 0) return PrefixedBatch(caller, batch, key).Run();
  google::protobuf::RepeatedPtrField<v1::Sequence> sequences;
  for (const v1::Sequence* own : batch.sequences) {
    v1::Sequence& led = *sequences.Add();
    led.add_ids(*batch.options.prefix_ids().rbegin());
    if (!own->token_types().empty()) led.add_token_types(0);
    led.MergeFrom(*own);
  }
  EncodeBatch led = batch;
  led.sequences = {std::as_const(sequences).data(), batch.sequences.size()};
  return PrefixedBatch(caller, led, key).Run();
}

}  // namespace ringattn::coordinator
