ringattn_test(launch_test SOURCES launch_test.cc DEPS ringattn_daemon ringattn_gpus)
ringattn_test(topology_test SOURCES topology_test.cc DEPS ringattn_topology)
ringattn_test(task_pacer_test SOURCES task_pacer_test.cc DEPS ringattn_rank)

add_executable(breakable_worker breakable_worker.cc)
target_link_libraries(breakable_worker PRIVATE ringattn_rank)
target_compile_options(breakable_worker PRIVATE -O0)

ringattn_library(ringattn_service_test_support
  SOURCES calls.cc faults.cc harness.cc raw_calls.cc
  PUBLIC ringattn_client ringattn_encoder_test_support ringattn_test_support)
target_compile_options(ringattn_service_test_support PRIVATE -O0)
add_dependencies(ringattn_service_test_support breakable_worker ringattn-coordinator ringattn-worker)

ringattn_test(service_test
  SOURCES resilience_test.cc serving_test.cc sharing_test.cc
  DEPS ringattn_bench_proto ringattn_service_test_support)

ringattn_test(client_test SOURCES client_test.cc DEPS ringattn_service_test_support)

ringattn_test(routes_test
  SOURCES routes_test.cc
  DEPS ringattn_coordination ringattn_service_test_support)

if(RINGATTN_CUDA)
  ringattn_test(service_gpu_test GPU
    SOURCES service_gpu_test.cc
    DEPS ringattn_service_test_support)
endif()
