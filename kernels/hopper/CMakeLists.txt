# wgmma exists only in sm_90a, so these files ignore the build's list of architectures.
set(variants size32 short32 size64 short64 size72 size80 size96 size128 size192 size256
  sage64 sage72 sage80 sage128
  sparse64 sparse96 sparse128 sparse192 sparse256 sparse_sage64 sparse_sage80 sparse_sage128)
list(TRANSFORM variants REPLACE ".+" "variants/\\0.cu")
add_library(ringattn_hopper_variants OBJECT
  ${variants} ../sage/centres.cu ../sage/quantize.cu)
set_target_properties(ringattn_hopper_variants PROPERTIES CUDA_ARCHITECTURES OFF)
target_compile_options(ringattn_hopper_variants PRIVATE -gencode=arch=compute_90a,code=sm_90a)
target_link_libraries(ringattn_hopper_variants PRIVATE ringattn_kernel_contract)

target_sources(ringattn_kernels PRIVATE
  attention.cc launcher.cc $<TARGET_OBJECTS:ringattn_hopper_variants>)
