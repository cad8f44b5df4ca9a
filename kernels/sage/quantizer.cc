#include "kernels/sage/quantizer.h"

#include "kernels/cuda/runtime.h"
#include "kernels/sage/stages.h"

namespace ringattn::kernels::sage {
namespace {

std::vector<Sequence> ListSequences(const QuantizerJob& job, const std::vector<TokenRun>& chunks) {
  std::vector<Sequence> sequences;
  sequences.reserve(job.kv_lengths.size());
  for (const int64_t length : job.kv_lengths) {
    sequences.push_back({.length = static_cast<int32_t>(length)});
  }
  for (int32_t i = 0; i < std::ssize(chunks); ++i) {
    Sequence& sequence = sequences[chunks[i].sequence];
    if (sequence.chunk_count++ == 0) sequence.first_chunk = i;
  }
  return sequences;
}

class GpuQuantizer final : public Quantizer {
 public:
  GpuQuantizer(Device& device, const AttentionProblem& problem, ScaleBlocks blocks)
      : device_(device),
        problem_(problem),
        blocks_(blocks),
        format_(problem.head_size, problem.v_head_size) {}

  absl::Status Prepare(const QuantizerJob& job) {
    const std::vector<TokenRun> key_chunks = CutIntoChunks(job.keys);
    const int64_t queries = job.query_rows() * problem_.heads;
    const int64_t kv_heads = problem_.kv_heads();
    ASSIGN_OR_RETURN(query_chunks_, device_.AllocateFrom<TokenRun>(CutIntoChunks(job.queries)));
    ASSIGN_OR_RETURN(key_chunks_, device_.AllocateFrom<TokenRun>(key_chunks));
    ASSIGN_OR_RETURN(sequences_, device_.AllocateFrom<Sequence>(ListSequences(job, key_chunks)));
    ASSIGN_OR_RETURN(partial_, Allocate<KeySummary>(std::ssize(key_chunks) * kv_heads));
    ASSIGN_OR_RETURN(centres_, Allocate<Centres>(std::ssize(job.kv_lengths) * kv_heads));
    ASSIGN_OR_RETURN(q_, device_.AllocateWorkspace(queries * format_.k_size));
    ASSIGN_OR_RETURN(q_scales_, Allocate<QueryScale>(queries));
    ASSIGN_OR_RETURN(
        pages_, device_.AllocateWorkspace(job.paged_rows() * kv_heads * format_.bytes_per_key()));
    // No kernel writes the gap after a page's scales, yet it travels.
    return pages_.lent() ? absl::OkStatus() : device_.Fill(pages_.data(), 0, pages_.size());
  }

  absl::Status Summarize(const Operands& exact, KeySummary* summaries) override {
    return cuda::ToStatus(
        LaunchSummarize(K(exact), V(exact), sequences(), partial_.data<KeySummary>(), summaries,
                        cuda::Activate(device_)),
        "summarising K and V");
  }

  absl::StatusOr<QuantizedOperands> Quantize(const Operands& exact, const KeySummary* summaries,
                                             int ranks) override {
    cudaStream_t stream = cuda::Activate(device_);
    auto* centres = centres_.data<Centres>();
    const auto scaling = [&](int block) {
      return Scaling{centres, problem_.kv_heads(), block, format_};
    };
    const Source q = SourceOf(exact.q, problem_.heads, problem_.head_size, query_chunks_);
    const QueryTarget target = {q_.data<int8_t>(), q_scales_.data<QueryScale>(),
                                problem_.first_head, problem_.heads_per_kv_head};
    RETURN_IF_CUDA_ERROR(LaunchFindCentres(summaries, ranks, sequences(), centres, stream));
    RETURN_IF_CUDA_ERROR(LaunchQuantizeV(V(exact), scaling(blocks_.v), pages_.data(), stream));
    RETURN_IF_CUDA_ERROR(LaunchQuantizeK(K(exact), scaling(blocks_.k), pages_.data(), stream));
    RETURN_IF_CUDA_ERROR(LaunchQuantizeQ(q, scaling(blocks_.q), target, stream));
    return QuantizedOperands{target.q, target.scales, pages_.data(), centres};
  }

 private:
  template <typename T>
  absl::StatusOr<Buffer> Allocate(int64_t count) {
    return device_.AllocateWorkspace(count * int64_t{sizeof(T)});
  }
  template <typename T>
  static int Count(const Buffer& buffer) {
    return static_cast<int>(buffer.size() / sizeof(T));
  }

  Source SourceOf(ConstRows rows, int heads, int size, const Buffer& chunks) const {
    return {problem_.dtype, rows, heads, size, chunks.data<TokenRun>(), Count<TokenRun>(chunks)};
  }
  Source K(const Operands& exact) const {
    return SourceOf(exact.k, problem_.kv_heads(), problem_.head_size, key_chunks_);
  }
  Source V(const Operands& exact) const {
    return SourceOf(exact.v, problem_.kv_heads(), problem_.v_head_size, key_chunks_);
  }
  Sequences sequences() const {
    return {sequences_.data<Sequence>(), Count<Sequence>(sequences_), problem_.kv_heads()};
  }

  Device& device_;
  const AttentionProblem problem_;
  const ScaleBlocks blocks_;
  const PageFormat format_;
  Buffer query_chunks_, key_chunks_, sequences_, partial_, centres_, q_, q_scales_, pages_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Quantizer>> PrepareQuantizer(Device& device,
                                                            const AttentionProblem& problem,
                                                            const QuantizerJob& job) {
  auto quantizer = std::make_unique<GpuQuantizer>(device, problem, job.blocks);
  RETURN_IF_ERROR(quantizer->Prepare(job));
  return quantizer;
}

}  // namespace ringattn::kernels::sage
