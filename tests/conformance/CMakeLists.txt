# One suite for every back end. "hosts" is shared memory within pretended hosts and MPI between them.
set(conformance_sources collectives_test.cpp errors_test.cpp fetch_test.cpp
    fixture.cpp job.cpp simulation_test.cpp join_test.cpp messages_test.cpp ordering_test.cpp
    parts_test.cpp results_test.cpp sets_test.cpp
    shared_memory_test.cpp stress_test.cpp trial.cpp)
if(HALAY_WITH_CUDA)
  list(APPEND conformance_sources streams_test.cpp)
endif()
list(TRANSFORM conformance_sources PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)
set(conformance_sources ${conformance_sources} PARENT_SCOPE)
add_executable(conformance_tests ${conformance_sources})
target_link_libraries(conformance_tests PRIVATE halay::runtime MPI::MPI_CXX test_ranks ${cuda_library})
halay_add_rank_tests(conformance conformance_tests BACKENDS shm mpi nccl RANKS 1 2 3 4)
halay_add_rank_tests(conformance conformance_tests BACKENDS hosts RANKS 3 4 5)
halay_add_rank_tests(conformance conformance_tests BACKENDS pinned RANKS 2 3)
# Ranks that meet through a store: over Unix sockets, and between pretended hosts over UCX.
halay_add_rank_tests(conformance.socket conformance_tests BACKENDS mpi RANKS 3
                     LABELS conformance ENVIRONMENT HALAY_TEST_STORE=1)
if(HALAY_WITH_UCX)
  halay_add_rank_tests(conformance.ucx conformance_tests BACKENDS hosts RANKS 3
                       LABELS conformance ENVIRONMENT HALAY_TEST_STORE=1)
endif()
halay_add_thread_tests(conformance conformance_tests 5 BACKENDS shm hosts)
add_executable(huge_tests huge_test.cpp)
target_link_libraries(huge_tests PRIVATE halay::runtime test_ranks ${cuda_library})
halay_add_rank_tests(huge huge_tests BACKENDS shm mpi hosts nccl pinned RANKS 3)
add_test(NAME huge.full_size COMMAND halayrun -np 2 $<TARGET_FILE:huge_tests> --gtest_brief=1
         --gtest_filter=*2To31ElementsOfUint8)
set_tests_properties(huge.full_size PROPERTIES TIMEOUT 240 ${busy} LABELS huge
                     ENVIRONMENT "HALAY_TEST_FULL_SIZE=1;GLIBC_TUNABLES=glibc.malloc.hugetlb=1")
