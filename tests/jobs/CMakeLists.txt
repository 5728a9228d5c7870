# Whole jobs, seen from outside.
set(scenario_sources ending_scenarios.cpp membership_scenarios.cpp scenarios.cpp
    store_scenarios.cpp timeline_scenarios.cpp)
list(TRANSFORM scenario_sources PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)
set(scenario_sources ${scenario_sources} PARENT_SCOPE)
add_executable(scenario ${scenario_sources})
target_link_libraries(scenario PRIVATE halay::runtime MPI::MPI_CXX)
add_executable(plain_rank plain_rank.cpp)
target_link_libraries(plain_rank PRIVATE halay::runtime ${CMAKE_DL_LIBS})
add_library(other_mpi MODULE other_mpi.cpp)
add_library(test_jobs STATIC job.cpp)
add_dependencies(test_jobs plain_rank other_mpi)
target_include_directories(test_jobs PUBLIC ${PROJECT_SOURCE_DIR}/runtime/include)
target_compile_definitions(test_jobs PUBLIC HALAY_BIN="${PROJECT_BINARY_DIR}/bin"
                           HALAY_SOURCE_DIR="${PROJECT_SOURCE_DIR}"
                           HALAY_PLAIN_RANK="$<TARGET_FILE:plain_rank>"
                           HALAY_OTHER_MPI="$<TARGET_FILE:other_mpi>"
                           HALAY_MPI_FOLDER="${HALAY_MPI_FOLDER}" HALAY_UCX_FOLDER="${HALAY_UCX_FOLDER}"
                           HALAY_WITH_UCX=$<BOOL:${HALAY_WITH_UCX}>
                           HALAY_MPIRUN="${HALAY_MPIRUN}" HALAY_SCENARIO="$<TARGET_FILE:scenario>")
target_link_libraries(test_jobs PUBLIC GTest::gtest_main nlohmann_json::nlohmann_json)
add_executable(job_tests direct_test.cpp faults_test.cpp hangs_test.cpp launcher_test.cpp lifetime_test.cpp
               lint_test.cpp membership_test.cpp saving_test.cpp store_test.cpp timeline_test.cpp
               loading_test.cpp waits_test.cpp)
if(TARGET halay_example_data AND TARGET halay-bench)
  target_sources(job_tests PRIVATE benchmarks_test.cpp examples_test.cpp
                 ${PROJECT_SOURCE_DIR}/benchmarks/workload_list.cpp)
endif()
target_compile_definitions(job_tests PRIVATE HALAY_WITH_NCCL=$<BOOL:${HALAY_WITH_NCCL}>)
target_link_libraries(job_tests PRIVATE halay_launcher halay_job test_jobs)
add_library(faulty_system MODULE faulty_system.cpp)
target_link_libraries(faulty_system PRIVATE ${CMAKE_DL_LIBS})
target_compile_definitions(job_tests PRIVATE HALAY_FAULTY_SYSTEM="$<TARGET_FILE:faulty_system>")
set(computing Examples.*:Bench.*:LiveFindings.*)
gtest_discover_tests(job_tests TEST_PREFIX jobs. DISCOVERY_MODE PRE_TEST TEST_FILTER ${computing}
                     PROPERTIES LABELS jobs TIMEOUT 600 ${busy})
gtest_discover_tests(job_tests TEST_PREFIX jobs. DISCOVERY_MODE PRE_TEST TEST_FILTER -${computing}
                     PROPERTIES LABELS jobs TIMEOUT 600)

# The same without MPI: the quick ones by default, and with `ctest -C external` the others.
set(quick Launcher.Passes* Launcher.Tags* Launcher.LeavesInput* Launcher.SaysWhy*
    Launcher.KeepsTheRanksOff* Placement.SharesTheCores* End.ComesSoonAfterASignal*
    Threads.StartAgain* Threads.SayOnASignal* Saving.SurvivesASigterm* Suspension.* Supervisor.*
    Init.InAChild* Fork.* Finalize.NamesAStopped*)
set(others Launcher.* Placement.* Saving.* Threads.* Start.* Stall.* Timeline.* Join.* Signal.*
    Deadlock.* Faults.* Resources.* End.* Finalize.* Mounts.WhoseShared*)
set(needs_mpi Launcher.EveryWay* Launcher.RunsACommandLine* Launcher.PrintsACommand*
    Launcher.BlamesNoRank* Launcher.HasItsRanks* Threads.LeaveMpi* Threads.SubmitNothing*
    End.AfterAFailure* Start.AmongSome*)
list(JOIN others : others)
list(JOIN quick : quick)
list(JOIN needs_mpi : needs_mpi)
add_test(NAME jobs.without_mpi COMMAND job_tests --gtest_filter=${quick})
add_test(NAME jobs.external.without_mpi CONFIGURATIONS external
         COMMAND job_tests --gtest_filter=${others}-${quick}:${needs_mpi})
# The scenarios link MPI, whose UCX would spend 0.3 s on its memory hooks.
set_tests_properties(jobs.without_mpi jobs.external.without_mpi PROPERTIES LABELS jobs
                     TIMEOUT 900 ENVIRONMENT "HALAY_TEST_WITHOUT_MPI=1;UCX_MEM_EVENTS=no")
set_tests_properties(jobs.external.without_mpi PROPERTIES LABELS external)
