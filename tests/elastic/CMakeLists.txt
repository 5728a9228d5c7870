# Elastic jobs of a worker without LibTorch.
add_executable(elastic_worker worker.cpp)
target_link_libraries(elastic_worker PRIVATE halay::runtime halay_command_line halay_job)

add_library(test_elastic STATIC history.cpp)
add_dependencies(test_elastic elastic_worker halayrun halay-report)
target_compile_definitions(test_elastic PUBLIC HALAY_ELASTIC_WORKER="$<TARGET_FILE:elastic_worker>")
target_link_libraries(test_elastic PUBLIC test_jobs halay_support)

add_executable(round_tests launcher_test.cpp rounds_test.cpp timeline_test.cpp)
target_link_libraries(round_tests PRIVATE test_elastic halay_launcher nlohmann_json::nlohmann_json)
target_compile_definitions(round_tests PRIVATE HALAY_FAULTY_SYSTEM="$<TARGET_FILE:faulty_system>")
add_dependencies(round_tests faulty_system)
gtest_discover_tests(round_tests TEST_PREFIX elastic. DISCOVERY_MODE PRE_TEST
                     PROPERTIES LABELS elastic TIMEOUT 120)

add_executable(chaos_tests chaos.cpp chaos_test.cpp live_workers.cpp ../hosts/testbed.cpp)
target_link_libraries(chaos_tests PRIVATE test_elastic halay_launcher halay_command_line)
target_compile_definitions(chaos_tests PRIVATE HALAY_OLD_MPIRUN="" HALAY_OLD_SCENARIO="")
if(HALAY_TORCH)
  halay_add_torch_program(elastic_torch_worker torch_worker.cpp)
  target_compile_options(elastic_torch_worker PRIVATE -O3)  # That of the precompiled header.
  target_link_libraries(elastic_torch_worker PRIVATE halay_command_line halay_job)
  add_dependencies(chaos_tests elastic_torch_worker)
  set(torch_worker $<TARGET_FILE:elastic_torch_worker>)
endif()
target_compile_definitions(chaos_tests PRIVATE HALAY_ELASTIC_TORCH_WORKER="${torch_worker}")
gtest_discover_tests(chaos_tests TEST_PREFIX elastic. DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES
                     PROPERTIES LABELS elastic TIMEOUT 300 PROCESSORS 2)

# The same with LibTorch, and its programs from tests/torch.
if(TARGET halay-elastic)
  halay_add_torch_program(accumulating_worker accumulating_worker.cpp)
  target_compile_options(accumulating_worker PRIVATE -O3)
  halay_add_torch_program(phases_worker phases_worker.cpp)
  target_compile_options(phases_worker PRIVATE -O3)
  add_executable(elastic_training_tests training_test.cpp)
  add_dependencies(elastic_training_tests accumulating_worker elastic_adasum elastic_commits
                   elastic_trainer halay-elastic halayrun phases_worker)
  target_compile_definitions(elastic_training_tests PRIVATE
                             HALAY_ACCUMULATING_WORKER="$<TARGET_FILE:accumulating_worker>"
                             HALAY_ELASTIC_ADASUM="$<TARGET_FILE:elastic_adasum>"
                             HALAY_ELASTIC_COMMITS="$<TARGET_FILE:elastic_commits>"
                             HALAY_ELASTIC_TRAINER="$<TARGET_FILE:elastic_trainer>"
                             HALAY_PHASES_WORKER="$<TARGET_FILE:phases_worker>")
  if(TARGET emulated_trainer)
    add_dependencies(elastic_training_tests emulated_phases emulated_trainer)
    target_compile_definitions(elastic_training_tests PRIVATE
                               HALAY_EMULATED_PHASES="$<TARGET_FILE:emulated_phases>"
                               HALAY_EMULATED_TRAINER="$<TARGET_FILE:emulated_trainer>")
  endif()
  target_link_libraries(elastic_training_tests PRIVATE test_jobs)
  gtest_discover_tests(elastic_training_tests TEST_PREFIX elastic. DISCOVERY_MODE PRE_TEST
                       PROPERTIES LABELS elastic TIMEOUT 150 PROCESSORS 2)
endif()
