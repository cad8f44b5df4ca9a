# Both ends of a client's own connection to a rank. It needs nothing else of the daemons'.
ringattn_library(ringattn_link
  SOURCES connection.cc rows.cc sockets.cc tls.cc
  PUBLIC ringattn_proto absl::statusor absl::strings absl::time
  PRIVATE OpenSSL::SSL)
target_compile_options(ringattn_link PRIVATE ${RINGATTN_LIGHT_OPTIMIZATION})
