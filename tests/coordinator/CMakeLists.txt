ringattn_test(coordinator_test
  SOURCES batcher_test.cc call_guard_test.cc contexts_test.cc credentials_test.cc faults_test.cc
          membership_test.cc placement_test.cc precision_test.cc request_test.cc scheduling_test.cc
          shares_test.cc stream_pool_test.cc
  DEPS ringattn_coordination ringattn_test_support)
if(RINGATTN_SANITIZERS STREQUAL thread)
  target_sources(coordinator_test PRIVATE tsan_abseil.cc)
  set_target_properties(coordinator_test PROPERTIES ENABLE_EXPORTS ON)
endif()

# Apart, since ThreadSanitizer cannot see the order that gRPC gives.
ringattn_test(pollers_test SOURCES pollers_test.cc DEPS ringattn_coordination)
