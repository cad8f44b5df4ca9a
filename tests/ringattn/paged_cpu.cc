#include "tests/ringattn/paged_cpu.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "base/status_macros.h"
#include "kernels/convert.h"

namespace ringattn::test {
namespace {

using namespace kernels;  // NOLINT(google-build-using-namespace)

// One head of one key: its K and then its V.
class KeyCodec {
 public:
  explicit KeyCodec(AttentionProblem problem)
      : problem_(std::move(problem)), format_(problem_.head_size, problem_.v_head_size) {}

  const AttentionProblem& problem() const { return problem_; }
  int64_t Bytes(int64_t rows) const { return rows * problem_.kv_heads() * format_.bytes_per_key(); }

  std::vector<float> Read(const Operands& from, int64_t row, int head) const {
    std::vector<float> key(problem_.head_size + problem_.v_head_size);
    ToFloat(problem_.dtype, At(from.k, row, head * problem_.head_size), key.data(),
            problem_.head_size);
    ToFloat(problem_.dtype, At(from.v, row, head * problem_.v_head_size), &key[problem_.head_size],
            problem_.v_head_size);
    return key;
  }

  // The values share a power of two, which takes the key's last byte.
  void Encode(const std::vector<float>& key, std::byte* pages, int64_t row, int head) const {
    auto* to = reinterpret_cast<int8_t*>(pages + Offset(row, head));
    float largest = 1e-9F;
    for (const float value : key) largest = std::max(largest, std::abs(value));
    const int exponent = static_cast<int>(std::ceil(std::log2(largest / 127)));
    for (size_t i = 0; i < key.size(); ++i) {
      to[i] = static_cast<int8_t>(std::lround(std::ldexp(key[i], -exponent)));
    }
    to[key.size()] = static_cast<int8_t>(exponent);
  }

  std::vector<float> Decode(const std::byte* pages, int64_t row, int head) const {
    const auto* from = reinterpret_cast<const int8_t*>(pages + Offset(row, head));
    std::vector<float> key(problem_.head_size + problem_.v_head_size);
    for (size_t i = 0; i < key.size(); ++i) key[i] = std::ldexp(1.0F * from[i], from[key.size()]);
    return key;
  }

 private:
  const std::byte* At(ConstRows rows, int64_t row, int column) const {
    return static_cast<const std::byte*>(rows.data) +
           (row * rows.stride + column) * SizeOf(problem_.dtype);
  }
  int64_t Offset(int64_t row, int head) const {
    return (row / kPageKeys * problem_.kv_heads() + head) * format_.bytes() +
           row % kPageKeys * format_.bytes_per_key();
  }

  const AttentionProblem problem_;
  const PageFormat format_;
};

class CpuQuantizer final : public Quantizer {
 public:
  CpuQuantizer(const AttentionProblem& problem, QuantizerJob job)
      : codec_(problem),
        job_(std::move(job)),
        heads_(problem.kv_heads()),
        pages_(codec_.Bytes(job_.paged_rows())),
        centres_(job_.kv_lengths.size() * heads_) {}

  absl::Status Summarize(const Operands& exact, KeySummary* summaries) override {
    std::fill_n(summaries, centres_.size(), KeySummary{});
    ForEachKey([&](const TokenRun& range, int i, int head) {
      const std::vector<float> key = codec_.Read(exact, range.row + i, head);
      float* sums = summaries[range.sequence * heads_ + head].k_sum;
      for (int c = 0; c < codec_.problem().head_size; ++c) sums[c] += key[c];
    });
    return absl::OkStatus();
  }

  absl::StatusOr<QuantizedOperands> Quantize(const Operands& exact, const KeySummary* summaries,
                                             int ranks) override {
    std::ranges::fill(centres_, Centres{});
    for (size_t i = 0; i < ranks * centres_.size(); ++i) {
      const size_t at = i % centres_.size();
      for (int c = 0; c < kLargestQuantizedHead; ++c) {
        centres_[at].k[c] += summaries[i].k_sum[c] / job_.kv_lengths[at / heads_];
      }
    }
    ForEachKey([&](const TokenRun& range, int i, int head) {
      std::vector<float> key = codec_.Read(exact, range.row + i, head);
      const float* centre = centres_[range.sequence * heads_ + head].k;
      for (int c = 0; c < codec_.problem().head_size; ++c) key[c] -= centre[c];
      codec_.Encode(key, pages_.data(), range.paged_row + i, head);
    });
    return QuantizedOperands{.pages = pages_.data(), .centres = centres_.data()};
  }

 private:
  void ForEachKey(const std::function<void(const TokenRun&, int, int)>& visit) const {
    for (const TokenRun& range : job_.keys) {
      for (int i = 0; i < range.length * heads_; ++i) visit(range, i / heads_, i % heads_);
    }
  }

  const KeyCodec codec_;
  const QuantizerJob job_;
  const int heads_;
  std::vector<std::byte> pages_;
  std::vector<Centres> centres_;
};

// Gives every key this rank's centre back, which is right only if its owner took the same.
class PageReader final : public BlockKernel {
 public:
  PageReader(const AttentionProblem& problem, BlockSchedule schedule,
             std::unique_ptr<BlockKernel> exact)
      : codec_(problem), schedule_(std::move(schedule)), exact_(std::move(exact)) {}

  absl::Status Run(int step, const Operands& given) override {
    const AttentionProblem& problem = codec_.problem();
    const int heads = problem.kv_heads();
    if (given.key_rows % kPageKeys != 0) return absl::InternalError("a step holds part of a page");
    std::vector<uint16_t> k(given.key_rows * heads * problem.head_size);
    std::vector<uint16_t> v(given.key_rows * heads * problem.v_head_size);
    for (const Block& block : schedule_.steps[step]) {
      const int sequence = schedule_.queries[block.queries].sequence;
      for (const KeySegment& keys : block.keys) {
        for (int at = keys.row * heads; at < (keys.row + keys.length) * heads; ++at) {
          std::vector<float> key = codec_.Decode(given.quantized.pages, at / heads, at % heads);
          const float* centre = given.quantized.centres[sequence * heads + at % heads].k;
          for (int c = 0; c < problem.head_size; ++c) key[c] += centre[c];
          FromFloat(problem.dtype, key.data(), &k[at * problem.head_size], problem.head_size);
          FromFloat(problem.dtype, &key[problem.head_size], &v[at * problem.v_head_size],
                    problem.v_head_size);
        }
      }
    }
    Operands operands = given;
    operands.k = {k.data(), heads * problem.head_size};
    operands.v = {v.data(), heads * problem.v_head_size};
    return exact_->Run(step, operands);
  }

 private:
  const KeyCodec codec_;
  const BlockSchedule schedule_;
  const std::unique_ptr<BlockKernel> exact_;
};

class PagedCpu final : public Device {
 public:
  explicit PagedCpu(std::unique_ptr<Device> cpu)
      : Device(cpu->info(), cpu->memory_budget()), cpu_(std::move(cpu)) {}

  absl::Status Upload(void* to, const void* host, int64_t bytes) override {
    return cpu_->Upload(to, host, bytes);
  }
  absl::Status Download(void* host, const void* from, int64_t bytes) override {
    return cpu_->Download(host, from, bytes);
  }
  absl::Status Copy(void* to, const void* from, int64_t bytes) override {
    return cpu_->Copy(to, from, bytes);
  }
  absl::Status CopyHeads(const HeadCopy& copy) override { return cpu_->CopyHeads(copy); }
  absl::Status Merge(const PartialResults& merge) override { return cpu_->Merge(merge); }
  absl::Status Fill(void* to, uint8_t byte, int64_t bytes) override {
    return cpu_->Fill(to, byte, bytes);
  }
  absl::Status FillNormal(void* to, DType dtype, int64_t count, uint64_t seed) override {
    return cpu_->FillNormal(to, dtype, count, seed);
  }
  absl::StatusOr<bool> AllFinite(const Buffer& values, DType dtype, int64_t count) override {
    return cpu_->AllFinite(values, dtype, count);
  }
  absl::StatusOr<std::unique_ptr<Event>> CreateEvent() override { return cpu_->CreateEvent(); }
  absl::Status Synchronize() override { return cpu_->Synchronize(); }

  absl::StatusOr<std::unique_ptr<BlockKernel>> PrepareAttention(
      KernelKind kind, const AttentionProblem& problem, const BlockSchedule& schedule) override {
    AttentionProblem decoded = problem;
    decoded.quantized = false;
    ASSIGN_OR_RETURN(auto exact, cpu_->PrepareAttention(kind, decoded, schedule));
    if (!problem.quantized) return exact;
    return std::make_unique<PageReader>(problem, schedule, std::move(exact));
  }
  absl::StatusOr<std::unique_ptr<Quantizer>> PrepareQuantizer(KernelKind /*kind*/,
                                                              const AttentionProblem& problem,
                                                              const QuantizerJob& job) override {
    return std::make_unique<CpuQuantizer>(problem, job);
  }

 private:
  absl::StatusOr<void*> AllocateRaw(int64_t bytes) override {
    return std::aligned_alloc(256, RoundUp(bytes, 256));
  }
  void FreeRaw(void* data) override { std::free(data); }

  const std::unique_ptr<Device> cpu_;
};

}  // namespace

std::unique_ptr<Device> WithPages(std::unique_ptr<Device> cpu) {
  return std::make_unique<PagedCpu>(std::move(cpu));
}

}  // namespace ringattn::test
