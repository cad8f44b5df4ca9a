ringattn_library(ringattn_encoder_test_support
  SOURCES checkpoint.cc family_checks.cc harness.cc op_checks.cc streaming_checks.cc
  PUBLIC ringattn_encoder ringattn_encoder_ops ringattn_test_cluster ringattn_test_support)
target_compile_options(ringattn_encoder_test_support PRIVATE -O1)

ringattn_test(encoder_test
  SOURCES bench_test.cc family_test.cc graphs_test.cc load_test.cc pass_test.cc streaming_test.cc
  DEPS ringattn_bench ringattn_encoder_test_support)

if(RINGATTN_CUDA)
  ringattn_test(encoder_gpu_test GPU
    SOURCES encoder_gpu_test.cc graph_gpu_test.cc product_gpu_test.cc streaming_gpu_test.cc
    DEPS ringattn_encoder_test_support)
endif()
