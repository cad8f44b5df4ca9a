// Finds each sequence's centres, from a sample of each rank's keys. Any centre gives the same
// attention, and a good one only makes rounding cost less. Every sum has a fixed order, so all
// ranks get the same bits.
#include <cmath>

#include "kernels/sage/channels.cuh"
#include "kernels/sage/launch.cuh"

namespace ringattn::kernels::sage {
namespace {

constexpr int kSampledKeys = 128;
constexpr int kRowThreads = kLargestQuantizedHead / kChannels;
constexpr int kRowsAtOnce = kThreads / kRowThreads;

// One key from each of kSampledKeys equal parts, at places with no period. The first key is among
// them, since many models give it most of the weight.
__device__ int SampledRow(unsigned index, unsigned rows) {
  constexpr unsigned kGoldenRatio = 0x9E3779B9;
  if (rows <= kSampledKeys) return static_cast<int>(index);
  return static_cast<int>((uint64_t{index} * rows + __umulhi(index * kGoldenRatio, rows)) /
                          kSampledKeys);
}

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

// Both kernels have a block for each sequence and K/V head.
template <typename T>
__global__ void __launch_bounds__(kThreads) Summarize(Arguments arguments, KeySummary* summaries) {
  constexpr int kThreadRows = kSampledKeys / kRowsAtOnce;
  __shared__ KeySummary by_row[kRowsAtOnce];
  const Sequence sequence = arguments.sequences[blockIdx.x / arguments.k.heads];
  const int head = static_cast<int>(blockIdx.x % arguments.k.heads);
  const HeadRows<T> k(arguments.k, head, sequence.first_row, sequence.rows);
  const HeadRows<T> v(arguments.v, head, sequence.first_row, sequence.rows);
  const int first_sample = static_cast<int>(threadIdx.x) / kRowThreads;
  const int first_channel = static_cast<int>(threadIdx.x) % kRowThreads * kChannels;
  AwaitEarlierKernels();
  LetNextKernelStart();

  Channels<T> keys[kThreadRows];
  Channels<T> values[kThreadRows];
#pragma unroll
  for (int i = 0; i < kThreadRows; ++i) {
    const int row = SampledRow(first_sample + i * kRowsAtOnce, sequence.rows);
    keys[i] = k.Load(row, first_channel);
    values[i] = v.Load(row, first_channel);
  }
#pragma unroll
  for (int c = 0; c < kChannels; ++c) {
    Tally tally;
#pragma unroll
    for (int i = 0; i < kThreadRows; ++i) {
      if (first_sample + i * kRowsAtOnce >= sequence.rows) continue;
      tally.Add({keys[i][c], values[i][c], values[i][c], values[i][c]});
    }
    tally.Store(by_row[first_sample], first_channel + c);
  }
  __syncthreads();
  if (const int channel = static_cast<int>(threadIdx.x); channel < kLargestQuantizedHead) {
    Tally tally = Tally::Of(by_row, kRowsAtOnce, 1, channel);
    const float keys_per_sample = fmaxf(static_cast<float>(sequence.rows) / kSampledKeys, 1);
    tally.k_sum *= keys_per_sample;
    tally.v_sum *= keys_per_sample;
    tally.Store(summaries[blockIdx.x], channel);
  }
}

// A thread takes a channel.
template <typename T>
__global__ void FindCentres(Arguments arguments, const KeySummary* summaries, int ranks) {
  LetNextKernelStart();
  const auto length =
      static_cast<float>(arguments.sequences[blockIdx.x / arguments.k.heads].length);
  const int channel = static_cast<int>(threadIdx.x);
  AwaitEarlierKernels();
  const Tally tally = Tally::Of(summaries + blockIdx.x, ranks, gridDim.x, channel);
  // E4M3's error is in proportion to a value. So V's centre goes only as far towards the mean as
  // makes no sampled value larger: a key that takes most of the weight often has values near 0.
  const float v = fminf(fmaxf(tally.v_sum / length, 2 * fminf(tally.v_highest, 0)),
                        2 * fmaxf(tally.v_lowest, 0));
  // With no keys, or a key that is not finite, there is no centre. T must hold half of one exactly.
  const auto usable = [](float centre) { return isfinite(centre) ? 2 * float{T(centre / 2)} : 0; };
  arguments.centres[blockIdx.x].k[channel] = usable(tally.k_sum / length);
  arguments.centres[blockIdx.x].v[channel] = usable(v);
}

int64_t CountCentres(const Arguments& arguments) {
  return int64_t{arguments.sequence_count} * arguments.k.heads;
}

}  // namespace

cudaError_t LaunchSummarize(const Arguments& arguments, KeySummary* summaries,
                            cudaStream_t stream) {
  return Launch(Summarize<__half>, Summarize<__nv_bfloat16>, CountCentres(arguments), kThreads,
                stream, arguments, summaries);
}

cudaError_t LaunchFindCentres(const Arguments& arguments, const KeySummary* summaries, int ranks,
                              cudaStream_t stream) {
  return Launch(FindCentres<__half>, FindCentres<__nv_bfloat16>, CountCentres(arguments),
                kLargestQuantizedHead, stream, arguments, summaries, ranks);
}

}  // namespace ringattn::kernels::sage
