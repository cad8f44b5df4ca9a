ringattn_library(ringattn_encoder_ops
  SOURCES cpu_math.cc cpu_ops.cc fp8.cc ops.cc
  PUBLIC ringattn_kernels
  PRIVATE absl::strings hwy::hwy)
set_source_files_properties(fp8.cc PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math")

if(RINGATTN_CUDA)
  # wgmma exists only in sm_90a, so these files ignore the build's list of architectures.
  add_library(ringattn_hopper_products OBJECT hopper/bf16.cu hopper/f16.cu)
  set_target_properties(ringattn_hopper_products PROPERTIES CUDA_ARCHITECTURES OFF)
  target_compile_options(ringattn_hopper_products PRIVATE -gencode=arch=compute_90a,code=sm_90a)
  target_link_libraries(ringattn_hopper_products PRIVATE ringattn_kernel_contract)

  target_sources(ringattn_encoder_ops PRIVATE
    cuda_ops.cu library_products.cc hopper/products.cc $<TARGET_OBJECTS:ringattn_hopper_products>)
endif()

# What only language models need.
target_sources(ringattn_encoder_ops PRIVATE experts.cc logits.cc)
if(RINGATTN_CUDA)
  target_sources(ringattn_encoder_ops PRIVATE cuda_experts.cu cuda_logits.cu)
  target_link_libraries(ringattn_encoder_ops PRIVATE CUDA::cublas)
endif()
