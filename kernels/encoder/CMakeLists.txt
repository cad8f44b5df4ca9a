ringattn_library(ringattn_encoder_ops
  SOURCES cpu_math.cc cpu_ops.cc ops.cc
  PUBLIC ringattn_kernels
  PRIVATE absl::strings hwy::hwy)

if(RINGATTN_CUDA)
  target_sources(ringattn_encoder_ops PRIVATE cuda_ops.cu)
endif()

# What only language models need.
target_sources(ringattn_encoder_ops PRIVATE experts.cc logits.cc)
if(RINGATTN_CUDA)
  target_sources(ringattn_encoder_ops PRIVATE cuda_experts.cu cuda_logits.cu)
  target_link_libraries(ringattn_encoder_ops PRIVATE CUDA::cublas)
endif()
