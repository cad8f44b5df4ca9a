// Kernel launches as data, so that several can go to the GPU in one CUDA graph.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <tuple>
#include <vector>

#include "absl/status/status.h"

namespace ringattn::kernels::cuda {

// The kernel takes one argument.
struct KernelLaunch {
  const void* kernel = nullptr;
  dim3 grid;
  int threads = 0;
  int shared_bytes = 0;
  int cluster_size = 1;
  bool starts_early = false;  // As a programmatic dependent of the kernel before it.
};

cudaError_t LaunchNow(const KernelLaunch& launch, const void* argument, cudaStream_t stream);

// Holds launches back, and then queues them in order. Each method that queues them forgets them.
class HeldLaunches {
 public:
  void Add(const KernelLaunch& launch, std::span<const std::byte> argument);

  absl::Status QueueEach(cudaStream_t stream);

  // One graph serves all runs of launches with the same Topology, and has its nodes changed for
  // each, even while it is running. So a new size of batch seldom needs a new graph.
  absl::Status QueueAsGraph(cudaStream_t stream);

  int64_t graph_launches() const { return graph_launches_; }

 private:
  struct Held {
    KernelLaunch launch;
    size_t offset;  // Of its argument.
  };

  struct DestroyGraph {
    void operator()(cudaGraph_t graph) const { cudaGraphDestroy(graph); }
    void operator()(cudaGraphExec_t graph) const { cudaGraphExecDestroy(graph); }
  };

  struct Graph {
    std::unique_ptr<CUgraph_st, DestroyGraph> source;  // Owns the nodes.
    std::unique_ptr<CUgraphExec_st, DestroyGraph> executable;
    std::vector<cudaGraphNode_t> nodes;
  };

  // What cannot change in a node: whether it starts early, its cluster size, and for a launch of
  // clusters also its kernel and grid. Drivers accept changes to those, but do not carry them all
  // out.
  using Fixed = std::tuple<bool, int, uintptr_t, unsigned, unsigned, unsigned>;
  using Topology = std::vector<Fixed>;
  static Fixed FixedPartOf(const KernelLaunch& launch);

  absl::Status Make(Graph& graph);
  absl::Status Update(const Graph& graph);
  void Clear();

  std::vector<Held> held_;
  std::vector<std::byte> arguments_;
  std::map<Topology, Graph> graphs_;
  int64_t graph_launches_ = 0;
};

}  // namespace ringattn::kernels::cuda
