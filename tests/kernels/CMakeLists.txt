ringattn_library(ringattn_block_runner SOURCES block_runner.cc PUBLIC ringattn_test_support)

ringattn_test(kernels_test
  SOURCES attention_test.cc block_pool_test.cc contract_test.cc cudnn_calls_test.cc items_test.cc
          non_finite_test.cc work_plan_test.cc
  DEPS ringattn_block_runner)
target_compile_definitions(kernels_test PRIVATE DEVICE_UNDER_TEST=kCpu)

if(RINGATTN_CUDA)
  ringattn_test(kernels_gpu_test GPU
    SOURCES attention_test.cc cudnn_test.cc large_tensor_test.cc memory_test.cc non_finite_test.cc
            quantizer_test.cc tiling_test.cc
    DEPS ringattn_block_runner)
  target_compile_definitions(kernels_gpu_test PRIVATE DEVICE_UNDER_TEST=kCuda)
endif()
