// Finds each sequence's centres. Every sum has a fixed order, so all ranks get the same bits.
#include <cmath>

#include "kernels/sage/chunk.cuh"

namespace ringattn::kernels::sage {
namespace {

// One channel of a KeySummary.
struct Tally {
  float k_sum = 0;
  float v_sum = 0;
  float v_lowest = INFINITY;
  float v_highest = -INFINITY;

  __device__ void Add(const Tally& other) {
    k_sum += other.k_sum;
    v_sum += other.v_sum;
    v_lowest = fminf(v_lowest, other.v_lowest);
    v_highest = fmaxf(v_highest, other.v_highest);
  }

  // Of `count` summaries that lie `stride` apart.
  __device__ static Tally Of(const KeySummary* first, int count, int64_t stride, int channel) {
    Tally tally;
#pragma unroll 8
    for (int i = 0; i < count; ++i) {
      const KeySummary& from = first[i * stride];
      tally.Add({from.k_sum[channel], from.v_sum[channel], from.v_lowest[channel],
                 from.v_highest[channel]});
    }
    return tally;
  }

  __device__ void Store(KeySummary& to, int channel) const {
    to.k_sum[channel] = k_sum;
    to.v_sum[channel] = v_sum;
    to.v_lowest[channel] = v_lowest;
    to.v_highest[channel] = v_highest;
  }
};

template <typename T>
__global__ void __launch_bounds__(kThreads)
    SummarizeChunks(Source k_source, Source v_source, KeySummary* partial) {
  constexpr int kRowsInFlight = 4;
  __shared__ KeySummary by_row[kRowsAtOnce];
  const Chunk<T> k(k_source, blockIdx.x);
  const Chunk<T> v(v_source, blockIdx.x);
  BeginStage();

  Tally tallies[kChannels];
  for (int first = ThreadRow(); first < k.range.length; first += kRowsInFlight * kRowsAtOnce) {
    uint4 keys[kRowsInFlight];
    uint4 values[kRowsInFlight];
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      keys[i] = k.Load(first + i * kRowsAtOnce);
      values[i] = v.Load(first + i * kRowsAtOnce);
    }
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      if (first + i * kRowsAtOnce >= k.range.length) continue;
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        const float value = v.Channel(values[i], c);
        tallies[c].Add({k.Channel(keys[i], c), value, value, value});
      }
    }
  }
#pragma unroll
  for (int c = 0; c < kChannels; ++c) tallies[c].Store(by_row[ThreadRow()], FirstChannel() + c);
  __syncthreads();
  if (const int channel = static_cast<int>(threadIdx.x); channel < kLargestQuantizedHead) {
    Tally::Of(by_row, kRowsAtOnce, 1, channel).Store(partial[blockIdx.x], channel);
  }
}

// These two have a block for each sequence and head, and a thread for each channel.
__global__ void JoinChunks(const KeySummary* partial, Sequences sequences, KeySummary* summaries) {
  const Sequence sequence = sequences.list[blockIdx.x / sequences.kv_heads];
  const int channel = static_cast<int>(threadIdx.x);
  BeginStage();
  const int64_t first =
      int64_t{sequence.first_chunk} * sequences.kv_heads + blockIdx.x % sequences.kv_heads;
  Tally::Of(partial + first, sequence.chunk_count, sequences.kv_heads, channel)
      .Store(summaries[blockIdx.x], channel);
}

__global__ void FindCentres(const KeySummary* summaries, int ranks, Sequences sequences,
                            Centres* centres) {
  const auto length = static_cast<float>(sequences.list[blockIdx.x / sequences.kv_heads].length);
  const int channel = static_cast<int>(threadIdx.x);
  BeginStage();
  const Tally tally = Tally::Of(summaries + blockIdx.x, ranks, gridDim.x, channel);
  // E4M3's error is in proportion to a value. So V's centre goes only as far towards the mean as
  // makes no value larger: a key that takes most of the weight often has values near 0.
  const float v = fminf(fmaxf(tally.v_sum / length, 2 * fminf(tally.v_highest, 0)),
                        2 * fmaxf(tally.v_lowest, 0));
  // With no keys, or a key that is not finite, there is no centre.
  const auto finite = [](float centre) { return isfinite(centre) ? centre : 0; };
  centres[blockIdx.x].k[channel] = finite(tally.k_sum / length);
  centres[blockIdx.x].v[channel] = finite(v);
}

}  // namespace

cudaError_t LaunchSummarize(const Source& k, const Source& v, const Sequences& sequences,
                            KeySummary* partial, KeySummary* summaries, cudaStream_t stream) {
  const cudaError_t error =
      LaunchOver(SummarizeChunks<__half>, SummarizeChunks<__nv_bfloat16>, 1, stream, k, v, partial);
  if (error != cudaSuccess) return error;
  return Launch(JoinChunks, int64_t{sequences.count} * sequences.kv_heads, kLargestQuantizedHead,
                stream, partial, sequences, summaries);
}

cudaError_t LaunchFindCentres(const KeySummary* summaries, int ranks, const Sequences& sequences,
                              Centres* centres, cudaStream_t stream) {
  return Launch(FindCentres, int64_t{sequences.count} * sequences.kv_heads, kLargestQuantizedHead,
                stream, summaries, ranks, sequences, centres);
}

}  // namespace ringattn::kernels::sage
