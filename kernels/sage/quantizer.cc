#include "kernels/sage/quantizer.h"

#include "kernels/cuda/runtime.h"
#include "kernels/sage/stages.h"

namespace ringattn::kernels::sage {
namespace {

std::vector<Sequence> ListSequences(const QuantizerJob& job) {
  std::vector<Sequence> sequences;
  sequences.reserve(job.kv_lengths.size());
  for (const int64_t length : job.kv_lengths) {
    sequences.push_back({.length = static_cast<int32_t>(length)});
  }
  for (const TokenRun& run : job.keys) {
    Sequence& sequence = sequences[run.sequence];
    if (sequence.rows == 0) sequence.first_row = run.row;
    sequence.rows += run.length;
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
    const int64_t queries = job.query_rows() * problem_.heads;
    const int64_t kv_heads = problem_.kv_heads();
    ASSIGN_OR_RETURN(query_chunks_, device_.AllocateFrom<TokenRun>(CutIntoChunks(job.queries)));
    ASSIGN_OR_RETURN(key_chunks_, device_.AllocateFrom<TokenRun>(CutIntoChunks(job.keys)));
    ASSIGN_OR_RETURN(sequences_, device_.AllocateFrom<Sequence>(ListSequences(job)));
    ASSIGN_OR_RETURN(centres_, Allocate<Centres>(std::ssize(job.kv_lengths) * kv_heads));
    ASSIGN_OR_RETURN(q_, device_.AllocateWorkspace(queries * format_.k_size));
    ASSIGN_OR_RETURN(q_scales_, Allocate<QueryScale>(queries));
    ASSIGN_OR_RETURN(
        pages_, device_.AllocateWorkspace(job.paged_rows() * kv_heads * format_.bytes_per_key()));
    // No kernel writes the gap after a page's scales, yet it travels.
    return pages_.lent() ? absl::OkStatus() : device_.Fill(pages_.data(), 0, pages_.size());
  }

  absl::Status Summarize(const Operands& exact, KeySummary* summaries) override {
    return cuda::ToStatus(LaunchSummarize(ArgumentsFor(exact), summaries, cuda::Activate(device_)),
                          "summarising K and V");
  }

  absl::StatusOr<QuantizedOperands> Quantize(const Operands& exact, const KeySummary* summaries,
                                             int ranks) override {
    cudaStream_t stream = cuda::Activate(device_);
    const Arguments arguments = ArgumentsFor(exact);
    RETURN_IF_CUDA_ERROR(LaunchFindCentres(arguments, summaries, ranks, stream));
    RETURN_IF_CUDA_ERROR(LaunchQuantize(arguments, stream));
    return QuantizedOperands{arguments.q_out, arguments.q_scales, arguments.pages,
                             arguments.centres};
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

  Arguments ArgumentsFor(const Operands& exact) const {
    const auto source = [](ConstRows rows, int heads, int size, int block, const Buffer& chunks) {
      return Source{rows, heads, size, block, chunks.data<TokenRun>(), Count<TokenRun>(chunks)};
    };
    const int kv_heads = problem_.kv_heads();
    return {.dtype = problem_.dtype,
            .q = source(exact.q, problem_.heads, problem_.head_size, blocks_.q, query_chunks_),
            .k = source(exact.k, kv_heads, problem_.head_size, blocks_.k, key_chunks_),
            .v = source(exact.v, kv_heads, problem_.v_head_size, blocks_.v, key_chunks_),
            .first_head = problem_.first_head,
            .heads_per_kv_head = problem_.heads_per_kv_head,
            .sequences = sequences_.data<Sequence>(),
            .sequence_count = Count<Sequence>(sequences_),
            .format = format_,
            .centres = centres_.data<Centres>(),
            .q_out = q_.data<int8_t>(),
            .q_scales = q_scales_.data<QueryScale>(),
            .pages = pages_.data()};
  }

  Device& device_;
  const AttentionProblem problem_;
  const ScaleBlocks blocks_;
  const PageFormat format_;
  Buffer query_chunks_, key_chunks_, sequences_, centres_, q_, q_scales_, pages_;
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
