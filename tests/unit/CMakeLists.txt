# Without MPI's ranks.
add_executable(unit_tests
               launcher/channel_test.cpp launcher/hosts_test.cpp launcher/monitor_test.cpp
               launcher/output_test.cpp launcher/placement_test.cpp launcher/plan_test.cpp
               launcher/discovery_test.cpp launcher/elastic_options_test.cpp
               launcher/elastic/endings_test.cpp launcher/elastic/partitions_test.cpp
               launcher/elastic/rounds_test.cpp launcher/elastic/slots_test.cpp
               launcher/elastic/waits_test.cpp
               support/command_line_test.cpp timeline/record_test.cpp
               runtime/environment_test.cpp runtime/fusion_test.cpp runtime/gpu_test.cpp
               runtime/negotiator_test.cpp runtime/operation_table_test.cpp runtime/reducer_test.cpp
               runtime/ring_connection_test.cpp runtime/net_backend_test.cpp
               runtime/store_test.cpp runtime/store_transport_test.cpp runtime/transport_test.cpp
               runtime/traffic_test.cpp runtime/shm_backend_test.cpp runtime/watchdog_test.cpp
               runtime/arena_test.cpp runtime/direct_backend_test.cpp
               runtime/subgroup_meeting_test.cpp)
target_link_libraries(unit_tests PRIVATE halay_core halay_mpi halay_no_gpu halay_launcher test_values
                      halay_command_line GTest::gtest_main nlohmann_json::nlohmann_json)
target_compile_definitions(unit_tests PRIVATE HALAY_SOURCE_DIR="${PROJECT_SOURCE_DIR}"
                           HALAY_WITH_UCX=$<BOOL:${HALAY_WITH_UCX}>)
if(TARGET halay_example_data)
  find_package(ZLIB REQUIRED)
  target_sources(unit_tests PRIVATE examples/data_test.cpp)
  target_link_libraries(unit_tests PRIVATE halay_example_data ZLIB::ZLIB)
endif()
gtest_discover_tests(unit_tests TEST_PREFIX unit. DISCOVERY_MODE PRE_TEST
                     PROPERTIES LABELS unit TIMEOUT 120)
