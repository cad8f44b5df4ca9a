ringattn_library(ringattn_test_cluster
  SOURCES cluster.cc paged_cpu.cc random_jobs.cc sweep.cc transport_checks.cc
  PUBLIC ringattn ringattn_test_support GTest::gmock absl::strings)
target_compile_options(ringattn_test_cluster PRIVATE -O1)

ringattn_test(plan_test
  SOURCES balance_test.cc context_plan_test.cc cost_model_test.cc plan_test.cc spec_test.cc
  DEPS ringattn_plan ringattn_test_support absl::str_format)
ringattn_test(executor_test SOURCES executor_test.cc pacing_test.cc DEPS ringattn_test_cluster)
ringattn_test(executor_gpu_test GPU SOURCES executor_gpu_test.cc DEPS ringattn_test_cluster)
ringattn_test(bench_attend_test SOURCES bench_test.cc links_test.cc
  DEPS ringattn_bench ringattn_test_cluster nlohmann_json::nlohmann_json)

# These start other programs of the build under mpirun.
add_executable(transport_rank transport_rank.cc)
target_link_libraries(transport_rank PRIVATE ringattn_bench ringattn_test_cluster MPI::MPI_CXX)

ringattn_test(library_test SOURCES library_test.cc DEPS ringattn::ringattn absl::strings)
target_include_directories(library_test PRIVATE ${PROJECT_SOURCE_DIR})
add_dependencies(library_test example_mpi_cpu transport_rank)

ringattn_test(transport_gpu_test GPU SOURCES transport_gpu_test.cc
  DEPS ringattn_bench ringattn_test_cluster)
if(RINGATTN_CUDA)
  add_dependencies(transport_gpu_test example_mpi_cuda transport_rank)
endif()

# The examples build as a project of their own, against the installed library alone.
set(prefix ${CMAKE_CURRENT_BINARY_DIR}/installed)
add_test(NAME Package.Installs
  COMMAND ${CMAKE_COMMAND} --install ${PROJECT_BINARY_DIR} --component library --prefix ${prefix})
add_test(NAME Package.BuildsAnExample
  COMMAND ${CMAKE_CTEST_COMMAND}
    --build-and-test ${PROJECT_SOURCE_DIR}/examples ${CMAKE_CURRENT_BINARY_DIR}/examples
    --build-generator ${CMAKE_GENERATOR} --build-target example_mpi_cpu
    --build-options -DCMAKE_PREFIX_PATH=${prefix})
set_tests_properties(Package.Installs PROPERTIES LABELS cpu FIXTURES_SETUP installed)
set_tests_properties(Package.BuildsAnExample PROPERTIES LABELS cpu FIXTURES_REQUIRED installed)
