add_executable(routes-client routes_client.cc)
target_link_libraries(routes-client PRIVATE ringattn::client absl::strings)
target_compile_options(routes-client PRIVATE ${RINGATTN_LIGHT_OPTIMIZATION})

add_executable(bench_ulysses ulysses.cc)
target_link_libraries(bench_ulysses PRIVATE ringattn_bench absl::strings absl::str_format)
