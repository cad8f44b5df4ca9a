// Programmatic dependent launch, in which a kernel may start before the one ahead of it in its
// stream has ended. Before Hopper no kernel does, and these calls do nothing.
#pragma once

namespace ringattn::kernels {

// A kernel calls this before it touches memory that earlier kernels use.
__device__ inline void AwaitEarlierKernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// A dependent kernel behind this one starts once every block has called this, or has ended.
__device__ inline void LetNextKernelStart() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace ringattn::kernels
