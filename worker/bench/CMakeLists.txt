ringattn_library(ringattn_bench
  SOURCES attend_workload.cc bench_attend.cc bench_encode.cc bench_links.cc sample_check.cc timing.cc
  PUBLIC ringattn ringattn_encoder
  PRIVATE absl::strings)
