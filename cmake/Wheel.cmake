# What a wheel holds besides client/python, as the component "wheel".

# The protobuf modules, from grpcio-tools, so that a client needs nothing of the system.
find_package(Python REQUIRED COMPONENTS Interpreter)
set(modules ${PROJECT_BINARY_DIR}/python)
file(MAKE_DIRECTORY ${modules})
execute_process(
  COMMAND ${Python_EXECUTABLE} -m grpc_tools.protoc -I .
          --python_out ${modules} --pyi_out ${modules}
          ringattn/v1/ringattn.proto ringattn/internal/bench.proto ringattn/internal/rates.proto
  WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}/proto
  COMMAND_ERROR_IS_FATAL ANY)
# Inside the package, where it cannot collide with a user's own `tei`.
execute_process(
  COMMAND ${Python_EXECUTABLE} -m grpc_tools.protoc -I . --python_out ${modules}/ringattn/v1
          --pyi_out ${modules}/ringattn/v1 tei.proto
  WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}/proto/tei/v1
  COMMAND_ERROR_IS_FATAL ANY)
install(DIRECTORY ${modules}/ DESTINATION . COMPONENT wheel)

if(RINGATTN_CLIENT_ONLY)
  return()
endif()

# pip puts these in PREFIX/bin, PREFIX/lib/ringattn and PREFIX/share/ringattn. Gloo links libibverbs,
# and a copy would stand in for the host's in NCCL too, where it must match the fabric's drivers.
install(CODE "execute_process(
  COMMAND env ALSO_ON_HOST=ibverbs \"${PROJECT_SOURCE_DIR}/deploy/bundle/pack\"
          \"${SKBUILD_SCRIPTS_DIR}\" \"${SKBUILD_DATA_DIR}\" lib/ringattn
          \"$<TARGET_FILE:ringattn-coordinator>\" \"$<TARGET_FILE:ringattn-worker>\"
  COMMAND_ERROR_IS_FATAL ANY)" COMPONENT wheel)

# ringattn.torch finds its library inside the package, wherever pip has put that.
install(CODE "execute_process(
  COMMAND env ALSO_ON_HOST=ibverbs \"${PROJECT_SOURCE_DIR}/deploy/bundle/pack\"
          \"${SKBUILD_PLATLIB_DIR}/ringattn/_lib\" \"${SKBUILD_PLATLIB_DIR}/ringattn\" _lib
          \"$<TARGET_FILE:ringattn_binding>\"
  COMMAND_ERROR_IS_FATAL ANY)" COMPONENT wheel)

ringattn_install_launchers(wheel ${SKBUILD_SCRIPTS_DIR} ${SKBUILD_DATA_DIR}/share)
