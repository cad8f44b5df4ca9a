#include "kernels/cuda/launches.h"

#include "absl/cleanup/cleanup.h"
#include "kernels/cuda/runtime.h"

namespace ringattn::kernels::cuda {
namespace {

constexpr size_t kMostGraphs = 64;

cudaLaunchAttribute ClusterOf(const KernelLaunch& launch) {
  cudaLaunchAttribute cluster = {.id = cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {static_cast<unsigned>(launch.cluster_size), 1, 1};
  return cluster;
}

cudaKernelNodeParams NodeOf(const KernelLaunch& launch, void** argument) {
  return {.func = const_cast<void*>(launch.kernel),
          .gridDim = launch.grid,
          .blockDim = dim3(launch.threads),
          .sharedMemBytes = static_cast<unsigned>(launch.shared_bytes),
          .kernelParams = argument};
}

cudaError_t AddEdge(cudaGraph_t graph, cudaGraphNode_t from, cudaGraphNode_t to, bool early) {
  cudaGraphEdgeData edge = {};
  if (early) {
    edge.from_port = cudaGraphKernelNodePortProgrammatic;
    edge.type = cudaGraphDependencyTypeProgrammatic;
  }
#if CUDART_VERSION >= 13000
  return cudaGraphAddDependencies(graph, &from, &to, &edge, 1);
#else
  return cudaGraphAddDependencies_v2(graph, &from, &to, &edge, 1);
#endif
}

}  // namespace

cudaError_t LaunchNow(const KernelLaunch& launch, const void* argument, cudaStream_t stream) {
  cudaLaunchAttribute attributes[2];
  cudaLaunchConfig_t config = {.gridDim = launch.grid,
                               .blockDim = dim3(launch.threads),
                               .dynamicSmemBytes = static_cast<size_t>(launch.shared_bytes),
                               .stream = stream,
                               .attrs = attributes};
  if (launch.cluster_size > 1) attributes[config.numAttrs++] = ClusterOf(launch);
  if (launch.starts_early) {
    cudaLaunchAttribute& early = attributes[config.numAttrs++];
    early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    early.val.programmaticStreamSerializationAllowed = 1;
  }
  return cudaLaunchKernelExC(&config, launch.kernel, const_cast<void**>(&argument));
}

void HeldLaunches::Add(const KernelLaunch& launch, std::span<const std::byte> argument) {
  held_.push_back({launch, arguments_.size()});
  arguments_.insert(arguments_.end(), argument.begin(), argument.end());
}

absl::Status HeldLaunches::QueueEach(cudaStream_t stream) {
  const absl::Cleanup clear = [this] { Clear(); };
  for (const Held& held : held_) {
    RETURN_IF_ERROR(
        ToStatus(LaunchNow(held.launch, &arguments_[held.offset], stream), "launching a kernel"));
  }
  return absl::OkStatus();
}

absl::Status HeldLaunches::QueueAsGraph(cudaStream_t stream) {
  if (held_.empty()) return absl::OkStatus();
  const absl::Cleanup clear = [this] { Clear(); };
  Topology topology;
  topology.reserve(held_.size());
  for (const Held& held : held_) topology.push_back(FixedPartOf(held.launch));
  if (graphs_.size() == kMostGraphs && !graphs_.contains(topology)) graphs_.clear();
  Graph& graph = graphs_[std::move(topology)];
  // A graph takes memory from outside the budget, and the kernels can do without it.
  if (!(graph.executable == nullptr ? Make(graph) : Update(graph)).ok()) return QueueEach(stream);
  ++graph_launches_;
  return ToStatus(cudaGraphLaunch(graph.executable.get(), stream), "launching a graph");
}

HeldLaunches::Fixed HeldLaunches::FixedPartOf(const KernelLaunch& launch) {
  if (launch.cluster_size == 1) return {launch.starts_early, 1, 0, 0, 0, 0};
  const auto [x, y, z] = launch.grid;
  return {launch.starts_early,
          launch.cluster_size,
          reinterpret_cast<uintptr_t>(launch.kernel),
          x,
          y,
          z};
}

absl::Status HeldLaunches::Make(Graph& graph) {
  graph.nodes.clear();
  cudaGraph_t source = nullptr;
  RETURN_IF_CUDA_ERROR(cudaGraphCreate(&source, 0));
  graph.source.reset(source);
  for (const auto& [launch, offset] : held_) {
    void* argument = &arguments_[offset];
    const cudaKernelNodeParams parameters = NodeOf(launch, &argument);
    cudaGraphNode_t node = nullptr;
    RETURN_IF_CUDA_ERROR(cudaGraphAddKernelNode(&node, source, nullptr, 0, &parameters));
    if (launch.cluster_size > 1) {
      const cudaLaunchAttribute cluster = ClusterOf(launch);
      RETURN_IF_CUDA_ERROR(cudaGraphKernelNodeSetAttribute(node, cluster.id, &cluster.val));
    }
    if (!graph.nodes.empty()) {
      RETURN_IF_CUDA_ERROR(AddEdge(source, graph.nodes.back(), node, launch.starts_early));
    }
    graph.nodes.push_back(node);
  }
  cudaGraphExec_t executable = nullptr;
  RETURN_IF_CUDA_ERROR(cudaGraphInstantiate(&executable, source, 0));
  graph.executable.reset(executable);
  return absl::OkStatus();
}

absl::Status HeldLaunches::Update(const Graph& graph) {
  for (size_t i = 0; i < held_.size(); ++i) {
    void* argument = &arguments_[held_[i].offset];
    const cudaKernelNodeParams parameters = NodeOf(held_[i].launch, &argument);
    RETURN_IF_CUDA_ERROR(
        cudaGraphExecKernelNodeSetParams(graph.executable.get(), graph.nodes[i], &parameters));
  }
  return absl::OkStatus();
}

void HeldLaunches::Clear() {
  held_.clear();
  arguments_.clear();
}

}  // namespace ringattn::kernels::cuda
