#include "coordinator/requests/encode_request.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_join.h"
#include "base/status_macros.h"
#include "coordinator/requests/request_limits.h"
#include "daemon/wire.h"

namespace ringattn::coordinator {
namespace {

int FullWidth(const v1::EncodeRequest& request, const v1::Model& model) {
  if (WantsScores(request)) return model.labels_size();
  if (request.pooling() == v1::POOLING_LOGPROBS) return request.predict_next() ? 3 : 1;
  return request.pooling() == v1::POOLING_AUTO ? model.embedding_width() : model.width();
}

using Ids = google::protobuf::RepeatedField<int32_t>;

// The place of the first that is outside the vocabulary, or -1.
int FindUnknownId(const Ids& ids, const v1::Model& model) {
  const auto found = std::ranges::find_if(
      ids, [size = model.vocab_size()](int32_t id) { return id < 0 || id >= size; });
  return found == ids.end() ? -1 : static_cast<int>(found - ids.begin());
}

absl::Status UnknownId(const std::string& field, const Ids& ids, int position,
                       const v1::Model& model) {
  return Invalid(field, "[", position, "] is ", ids[position], ", but the vocabulary has ",
                 model.vocab_size(), " token ids");
}

absl::Status CheckTokenTypes(const v1::Sequence& sequence, size_t index, const v1::Model& model) {
  const int count = sequence.token_types_size();
  if (count != 0 && count != sequence.ids_size()) {
    return Invalid("sequences[", index, "] has ", count, " token_types, but ", sequence.ids_size(),
                   " ids");
  }
  for (int position = 0; position < count; ++position) {
    if (const int32_t type = sequence.token_types(position);
        type < 0 || type >= model.token_types()) {
      return Invalid("sequences[", index, "].token_types[", position, "] is ", type,
                     ", but the model's are from 0 to ", model.token_types() - 1);
    }
  }
  return absl::OkStatus();
}

absl::Status CheckScores(const v1::EncodeRequest& request, const v1::Model& model) {
  if (model.labels().empty()) {
    return Invalid("pooling asks for scores, but the model gives no scores: it is neither a ",
                   "reranker nor a classifier");
  }
  if (request.dimensions() != 0) {
    return Invalid("dimensions is ", request.dimensions(), ", but scores come for every label");
  }
  const auto spanned = std::ranges::find_if(request.sequences(), &v1::Sequence::spans_size);
  if (spanned == request.sequences().end()) return absl::OkStatus();
  return Invalid("sequences[", spanned - request.sequences().begin(),
                 "] has spans, but scores are of whole sequences");
}

absl::Status CheckLogprobs(const v1::EncodeRequest& request, const v1::Model& model) {
  if (request.pooling() != v1::POOLING_LOGPROBS) {
    return request.predict_next() ? Invalid("predict_next needs pooling logprobs")
                                  : absl::OkStatus();
  }
  if (!model.logprobs_obstacle().empty()) {
    return Invalid("the model gives no log-probabilities: ", model.logprobs_obstacle());
  }
  constexpr int64_t kExactFloats = 1 << 24;
  if (!request.predict_next() || model.vocab_size() <= kExactFloats) return absl::OkStatus();
  return Invalid("predict_next gives ids in fp32, which cannot hold all ", model.vocab_size());
}

absl::Status CheckLayers(const v1::EncodeRequest& request, const v1::Model& model) {
  if (request.layers().empty()) return absl::OkStatus();
  if (WantsScores(request) || request.pooling() == v1::POOLING_LOGPROBS) {
    return Invalid("layers is set, but a head reads only the last hidden state");
  }
  std::set<int> seen;
  for (const int layer : request.layers()) {
    if (layer > model.layers() || layer < -model.layers() - 1) {
      return Invalid("layers has ", layer, ", but the model's hidden states are from 0 to ",
                     model.layers(), ", or from ", -model.layers() - 1, " to -1");
    }
    if (!seen.insert(layer).second) return Invalid("layers has ", layer, " twice");
  }
  return CheckRange("the number of values in a row of all the layers",
                    int64_t{request.layers_size()} * FullWidth(request, model), 1,
                    kMaxChunkBytes / sizeof(float));
}

absl::Status CheckOutputs(const v1::EncodeRequest& request, const v1::Model& model) {
  RETURN_IF_ERROR(CheckLogprobs(request, model));
  RETURN_IF_ERROR(CheckLayers(request, model));
  if (WantsScores(request)) return CheckScores(request, model);
  const bool pooled = !WantsTokenRows(request);
  const char* pooling = request.pooling() == v1::POOLING_NONE ? "none" : "logprobs";
  if (!pooled && request.dimensions() != 0) {
    return Invalid("dimensions is ", request.dimensions(), ", but pooling ", pooling,
                   " gives whole rows");
  }
  RETURN_IF_ERROR(CheckRange("dimensions", request.dimensions(), 0, FullWidth(request, model)));
  int64_t covered = 0;
  for (int index = 0; index < request.sequences_size(); ++index) {
    const v1::Sequence& sequence = request.sequences(index);
    if (!pooled && !sequence.spans().empty()) {
      return Invalid("sequences[", index, "] has spans, but pooling ", pooling,
                     " gives every token");
    }
    for (int at = 0; at < sequence.spans_size(); ++at) {
      const v1::Span& span = sequence.spans(at);
      if (span.begin() < 0 || span.begin() >= span.end() || span.end() > sequence.ids_size()) {
        return Invalid("sequences[", index, "].spans[", at, "] is [", span.begin(), ", ",
                       span.end(), "), but must hold some of the sequence's ", sequence.ids_size(),
                       " tokens and no others");
      }
      covered += span.end() - span.begin();
    }
  }
  RETURN_IF_ERROR(CheckRange("the number of tokens in spans", covered, 0, kMaxSpanTokens));
  return CheckRange("the number of vectors", CountVectors(request) * CountStates(request), 1,
                    kMaxSequences);
}

}  // namespace

absl::StatusOr<std::vector<int64_t>> ParseEncode(const v1::EncodeRequest& request,
                                                 const v1::Model& model, int ranks) {
  if (const std::string& made_for = request.model_fingerprint();
      !made_for.empty() && made_for != model.fingerprint()) {
    return absl::FailedPreconditionError(
        absl::StrCat("model_fingerprint is ", Quoted(made_for), ", but the service's model has ",
                     Quoted(model.fingerprint()), ": call GetModel and tokenise again"));
  }
  RETURN_IF_ERROR(CheckExecution(request.execution(), ranks));
  RETURN_IF_ERROR(CheckRange("pooling", request.pooling(), 0, v1::Pooling_MAX));
  RETURN_IF_ERROR(
      CheckRange("the number of sequences", request.sequences_size(), 1, kMaxSequences));
  std::vector<int64_t> lengths;
  int64_t total = 0;
  for (const v1::Sequence& sequence : request.sequences()) {
    const size_t index = lengths.size();
    if (sequence.ids().empty()) {
      return Invalid("sequences[", index, "] has 0 tokens, but needs at least 1");
    }
    if (sequence.ids_size() > model.max_tokens()) {
      return Invalid("sequences[", index, "] has ", sequence.ids_size(),
                     " tokens, but the model's limit is ", model.max_tokens());
    }
    if (const int position = FindUnknownId(sequence.ids(), model); position >= 0) {
      return UnknownId(absl::StrCat("sequences[", index, "].ids"), sequence.ids(), position, model);
    }
    RETURN_IF_ERROR(CheckTokenTypes(sequence, index, model));
    lengths.push_back(sequence.ids_size());
    total += sequence.ids_size();
  }
  RETURN_IF_ERROR(CheckRange("the number of tokens in sequences", total, 1, kMaxEncodeTokens));
  RETURN_IF_ERROR(CheckOutputs(request, model));
  return lengths;
}

absl::Status CheckPrefix(const v1::EncodeRequest& request, std::span<const int64_t> lengths,
                         const internal::ServedModel& model) {
  const Ids& ids = request.prefix_ids();
  const v1::Model& sizes = model.description();
  if (ids.empty()) return absl::OkStatus();
  const auto causal = [](const internal::LayerKind& kind) { return kind.attention().causal(); };
  if (!std::ranges::all_of(model.layer_kinds(), causal)) {
    return Invalid("a prefix needs a causal model, but this one attends both ways, so the ",
                   "prefix's states would depend on each input. Put it before each as a prompt");
  }
  if (sizes.batch_invariant()) return Invalid("--batch-invariant cannot be combined with a prefix");
  RETURN_IF_ERROR(CheckRange("the number of prefix_ids", ids.size(), 1, kMaxEncodeTokens));
  if (const int position = FindUnknownId(ids, sizes); position >= 0) {
    return UnknownId("prefix_ids", ids, position, sizes);
  }
  const auto longest = std::ranges::max_element(lengths);
  const int64_t tokens = ids.size() + *longest;
  const auto too_long = [&](const auto&... limit) {
    return Invalid("the prefix has ", ids.size(), " tokens, and ", tokens, " with sequences[",
                   longest - lengths.begin(), "], but ", limit...);
  };
  if (tokens > sizes.max_tokens()) return too_long("the model's limit is ", sizes.max_tokens());
  if (model.rescaled_from() == 0 || tokens <= model.rescaled_from()) return absl::OkStatus();
  return too_long("beyond ", model.rescaled_from(), " the model's dynamic rotary scaling depends ",
                  "on each input's length, so inputs cannot share a prefix");
}

absl::StatusOr<internal::ValidSpec> LayerSpec(const internal::LayerKind& kind,
                                              std::vector<int64_t> lengths,
                                              const std::optional<Sage>& sage) {
  AttentionSpec spec = daemon::FromProto(kind.attention(), DType::kF32);
  spec.sage = sage;
  spec.lengths = std::move(lengths);
  return internal::ValidSpec::From(std::move(spec));
}

absl::StatusOr<Job> EncodeJob(std::shared_ptr<const internal::ServedModel> model,
                              std::vector<int64_t> lengths, const v1::Execution& execution) {
  if (model->layer_kinds().empty()) return absl::InternalError("the workers' model has no layer");
  ASSIGN_OR_RETURN(internal::ValidSpec spec, LayerSpec(model->layer_kinds(0), std::move(lengths)));
  return Job{.spec = std::move(spec),
             .execution = execution,
             .kind = Job::Kind::kEncode,
             .model = std::move(model)};
}

bool WantsScores(const v1::EncodeRequest& request) {
  return request.pooling() == v1::POOLING_LOGITS || request.pooling() == v1::POOLING_SCORES;
}

bool WantsTokenRows(const v1::EncodeRequest& request) {
  return request.pooling() == v1::POOLING_NONE || request.pooling() == v1::POOLING_LOGPROBS;
}

int CountStates(const v1::EncodeRequest& request) { return std::max(request.layers_size(), 1); }

std::vector<int> LayersOf(const v1::EncodeRequest& request, const v1::Model& model) {
  std::vector<int> layers(request.layers().begin(), request.layers().end());
  for (int& layer : layers) layer += layer < 0 ? model.layers() + 1 : 0;
  return layers;
}

Extent ExtentOf(const v1::EncodeRequest& request, const v1::Model& model) {
  if (request.layers().empty()) return {.logprobs = request.pooling() == v1::POOLING_LOGPROBS};
  return {.layers = std::max(std::ranges::max(LayersOf(request, model)), 1),
          .copied_states = WantsTokenRows(request) ? request.layers_size() - 1 : 0};
}

int64_t CountVectors(const v1::Sequence& sequence) { return std::max(sequence.spans_size(), 1); }

int64_t CountVectors(const v1::EncodeRequest& request) {
  int64_t count = 0;
  for (const v1::Sequence& sequence : request.sequences()) count += CountVectors(sequence);
  return count;
}

int VectorWidth(const v1::EncodeRequest& request, const v1::Model& model) {
  return CountStates(request) *
         (request.dimensions() > 0 ? request.dimensions() : FullWidth(request, model));
}

std::string BatchKind(const v1::EncodeRequest& request) {
  const v1::Execution& execution = request.execution();
  const v1::Sage& sage = execution.sage();
  return absl::StrCat(request.pooling(), " ", request.dimensions(), " ", execution.strategy(), " ",
                      execution.kernel(), execution.has_sage() ? " sage " : " exact ",
                      sage.q_block(), " ", sage.k_block(), " ", sage.v_block(), " ",
                      absl::StrJoin(request.layers(), ","));
}

std::vector<Batch> CutIntoBatches(std::span<const int64_t> lengths, int64_t max_tokens) {
  std::vector<Batch> batches;
  int64_t token = 0;
  for (int64_t sequence = 0; sequence < std::ssize(lengths); ++sequence) {
    if (batches.empty() || token + lengths[sequence] - batches.back().first_token > max_tokens) {
      batches.push_back({sequence, token, {}});
    }
    batches.back().lengths.push_back(lengths[sequence]);
    token += lengths[sequence];
  }
  return batches;
}

}  // namespace ringattn::coordinator
