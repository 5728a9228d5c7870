halay_add_torch_program(torch_tests
                        collectives_test.cpp custom_ops_test.cpp
                        distributed_test.cpp drift_test.cpp elastic_test.cpp gradients_test.cpp
                        loops_test.cpp options_test.cpp overlap_test.cpp
                        power_sgd/power_sgd_test.cpp
                        process_group_test.cpp replicas_test.cpp sampler_test.cpp
                        sync_batch_norm_test.cpp tensors_test.cpp
                        training_test.cpp exchanges/sharded_test.cpp)
# A target of its own, since the build under AddressSanitizer takes its object too.
add_library(torch_memory_tests OBJECT memory_test.cpp)
target_link_libraries(torch_memory_tests PRIVATE halay::torch GTest::gtest)
target_link_libraries(torch_tests PRIVATE torch_memory_tests test_ranks ${cuda_library})
if(HALAY_WITH_CUDA)
  target_sources(torch_tests PRIVATE streams_test.cpp)
endif()
if(TARGET halay-bench)
  target_sources(torch_tests PRIVATE bench_cases_test.cpp
                 ${PROJECT_SOURCE_DIR}/benchmarks/cases.cpp)
  target_link_libraries(torch_tests PRIVATE halay_bare_mpi)
endif()
halay_add_rank_tests(torch torch_tests BACKENDS shm mpi nccl RANKS 1 2 3 4 LABELS conformance)
halay_add_rank_tests(torch torch_tests BACKENDS hosts pinned RANKS 3 LABELS conformance)
halay_add_rank_tests(torch.uncached torch_tests BACKENDS shm RANKS 3 LABELS conformance
                     ENVIRONMENT HALAY_CACHE_CAPACITY=0 GTEST_FILTER=*Join*)

# A program of its own, since it shuts the process-wide runtime down.
halay_add_torch_program(torch_runtime_tests own_runtime_test.cpp second_init_test.cpp)
target_link_libraries(torch_runtime_tests PRIVATE test_ranks ${cuda_library})
halay_add_rank_tests(torch.own_runtime torch_runtime_tests BACKENDS shm RANKS 1 3 LABELS conformance)

# The workers of tests/elastic/training_test.cpp.
halay_add_torch_program(elastic_trainer elastic_trainer.cpp)
halay_add_torch_program(elastic_adasum elastic_adasum.cpp)
halay_add_torch_program(elastic_commits elastic_commits.cpp)
