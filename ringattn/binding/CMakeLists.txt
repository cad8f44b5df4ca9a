# What ringattn.torch loads through ctypes. It links neither Python nor PyTorch.
add_library(ringattn_binding MODULE c_api.cc tensors.cc)
target_link_libraries(ringattn_binding PRIVATE ringattn dlpack::dlpack absl::strings absl::synchronization)
set_target_properties(ringattn_binding PROPERTIES
  CXX_VISIBILITY_PRESET hidden LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
target_link_options(ringattn_binding PRIVATE LINKER:--exclude-libs,ALL)
if(RINGATTN_CUDA)
  target_sources(ringattn_binding PRIVATE watchdog.cc)
endif()
