// Hopper's barriers, clusters and tensor copies, behind named types.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "kernels/cuda/dependent_launch.cuh"

namespace ringattn::kernels::hopper {

inline constexpr int kWarpgroup = 128;

__device__ inline uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

__device__ inline int Lane() { return static_cast<int>(threadIdx.x % 32); }

// The same value, but the compiler works out what depends on it here, and does not keep that in
// registers all through a loop.
__device__ inline int Here(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

// A value that the compiler can see is the same throughout the warp.
__device__ inline int Uniform(int value) { return __shfl_sync(~0U, value, 0); }

// Of one block or two. %nclusterid is not used, since it goes stale when a graph's node is changed.
struct Cluster {
  __device__ static int Index() { return static_cast<int>(blockIdx.x) >> (Size() - 1); }
  __device__ static int Count() { return static_cast<int>(gridDim.x) >> (Size() - 1); }
  __device__ static int Size() { return static_cast<int>(__clusterSizeInBlocks()); }
  __device__ static int Rank() { return static_cast<int>(__clusterRelativeBlockRank()); }

  __device__ static void Sync() {
    asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
  }

  // The same shared variable in another block of the cluster.
  __device__ static uint32_t AddressIn(int block, const void* pointer) {
    uint32_t address;
    asm("mapa.shared::cluster.u32 %0, %1, %2;"
        : "=r"(address)
        : "r"(SharedAddress(pointer)), "r"(block));
    return address;
  }
};

// An mbarrier. A phase ends when its arrivals, and the bytes that it expects, are all in.
class Barrier {
 public:
  __device__ void Init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
  }
  __device__ static void PublishInits() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }

  __device__ void Arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }
  __device__ void ArriveIn(int block) {
    asm volatile(
        "mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(Cluster::AddressIn(block, this))
        : "memory");
  }
  __device__ void ArriveAndExpect(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  // Waits for the phase of this parity to end. On a new barrier, parity 1 counts as ended.
  // The last operand lets the thread sleep for that many nanoseconds, rather than spin. It
  // works only if the whole warp waits: lanes that stand elsewhere keep waking it.
  __device__ void Wait(uint32_t parity) {
    asm volatile(
        "{\n.reg .pred done;\n"
        "again:\n"
        "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1, 10000000;\n"
        "@!done bra again;\n}" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  // Stores to `variable` in another block, and counts 4 bytes on this barrier there.
  __device__ void SendTo(int block, int* variable, int value) {
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
            Cluster::AddressIn(block, variable)),
        "r"(value), "r"(Cluster::AddressIn(block, this))
        : "memory");
  }

  __device__ uint32_t address() const { return SharedAddress(&state_); }

 private:
  uint64_t state_;
};

// Where a box starts in a [rows, heads, size] tensor. What lies outside the tensor reads as 0.
struct Box {
  int row;
  int head;
  int column;
};

__device__ inline void LoadBox(void* to, const CUtensorMap& map, Box box, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(SharedAddress(to)),
      "l"(&map), "r"(box.column), "r"(box.head), "r"(box.row), "r"(barrier.address())
      : "memory");
}

__device__ inline void PrefetchBox(const CUtensorMap& map, Box box) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map),
               "r"(box.column), "r"(box.head), "r"(box.row)
               : "memory");
}

__device__ inline void PrefetchMap(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// One read fills `to`, and counts on `barrier`, in both blocks of a pair.
__device__ inline void LoadBoxForPair(void* to, const CUtensorMap& map, Box box, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(SharedAddress(to)),
      "l"(&map), "r"(box.column), "r"(box.head), "r"(box.row), "r"(barrier.address()),
      "h"(uint16_t{0b11})
      : "memory");
}

__device__ inline void LoadBytes(void* to, const void* global, int bytes, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(SharedAddress(to)),
      "l"(global), "r"(bytes), "r"(barrier.address())
      : "memory");
}

// Returns once the bytes can be loaded again.
__device__ inline void StoreBytes(void* global, const void* from, int bytes) {
  asm volatile(
      "cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;\n"
      "cp.async.bulk.commit_group;\n"
      "cp.async.bulk.wait_group 0;" ::"l"(global),
      "r"(SharedAddress(from)), "r"(bytes)
      : "memory");
}

// What lies outside the tensor is not written.
__device__ inline void StoreBox(const CUtensorMap& map, Box box, const void* from) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(&map),
      "r"(box.column), "r"(box.head), "r"(box.row), "r"(SharedAddress(from))
      : "memory");
}

// Returns once the shared memory of this thread's StoreBox calls may be overwritten.
__device__ inline void AwaitBoxesRead() {
  asm volatile("cp.async.bulk.commit_group;\ncp.async.bulk.wait_group.read 0;" ::: "memory");
}

__device__ inline void PrefetchToL2(const void* global, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes) : "memory");
}

// Orders this thread's stores to shared memory before reads by the tensor cores or TMA.
__device__ inline void FenceForAsyncReads() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ inline void LoadMatrices(uint32_t (&to)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(address)
               : "memory");
}

__device__ inline void StoreMatrices(uint32_t address, const uint32_t (&from)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
               : "memory");
}

template <int kRegisters>
__device__ inline void ShrinkRegistersTo() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ inline void GrowRegistersTo() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Warpgroups take turns at the tensor cores, so that one's softmax hides behind another's products.
template <int kWarpgroups>
class Turn {
 public:
  __device__ explicit Turn(int warpgroup) : warpgroup_(warpgroup) {
    if (warpgroup == kWarpgroups - 1) Pass();
  }
  __device__ void Take() const {
    asm volatile("bar.sync %0, %1;" ::"r"(1 + warpgroup_), "n"(2 * kWarpgroup) : "memory");
  }
  __device__ void Pass() const {
    const int next = warpgroup_ == kWarpgroups - 1 ? 0 : warpgroup_ + 1;
    asm volatile("bar.arrive %0, %1;" ::"r"(1 + next), "n"(2 * kWarpgroup) : "memory");
  }
  __device__ void Skip() const {
    Take();
    Pass();
  }

 private:
  int warpgroup_;
};

}  // namespace ringattn::kernels::hopper
