# What `cmake --install` gives, in the components daemons, library and client.

include(GNUInstallDirs)
include(CMakePackageConfigHelpers)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/ringattn)

set_target_properties(ringattn-coordinator ringattn-worker ringattn_shared
  PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS ringattn-coordinator ringattn-worker RUNTIME COMPONENT daemons)
ringattn_install_launchers(daemons ${CMAKE_INSTALL_BINDIR} ${CMAKE_INSTALL_DATADIR})

install(TARGETS ringattn_shared EXPORT ringattnTargets
  LIBRARY COMPONENT library
  INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY ringattn/include/ kernels/include/ TYPE INCLUDE COMPONENT library)
install(EXPORT ringattnTargets NAMESPACE ringattn:: DESTINATION ${package_dir} COMPONENT library)
write_basic_package_version_file(ringattnConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/ringattnConfig.cmake ${PROJECT_BINARY_DIR}/ringattnConfigVersion.cmake
  DESTINATION ${package_dir} COMPONENT library)

set_target_properties(ringattn_client PROPERTIES EXPORT_NAME client)
set_target_properties(ringattn_link PROPERTIES EXPORT_NAME link)
set_target_properties(ringattn_proto PROPERTIES EXPORT_NAME proto)
target_compile_features(ringattn_client INTERFACE cxx_std_20)
install(TARGETS ringattn_client ringattn_link ringattn_proto EXPORT ringattnClientTargets
  ARCHIVE COMPONENT client
  INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY client/cpp/include/ TYPE INCLUDE COMPONENT client)
install(FILES proto/ringattn/v1/ringattn.proto
              ${PROJECT_BINARY_DIR}/proto/ringattn/v1/ringattn.pb.h
              ${PROJECT_BINARY_DIR}/proto/ringattn/v1/ringattn.grpc.pb.h
  DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/ringattn/v1 COMPONENT client)
install(EXPORT ringattnClientTargets NAMESPACE ringattn:: DESTINATION ${package_dir}
  COMPONENT client)
