find_package(GTest REQUIRED)
include(GoogleTest)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
include_directories(${PROJECT_SOURCE_DIR})

# Registers PROGRAM as the tests NAME.<back end>.<ranks>, for each of BACKENDS and RANKS.
function(halay_add_rank_tests name program)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" "" "BACKENDS;RANKS;LABELS;ENVIRONMENT")
  foreach(backend IN LISTS arg_BACKENDS)
    foreach(ranks IN LISTS arg_RANKS)
      set(test ${name}.${backend}.${ranks})
      set(labels ${name} ${arg_LABELS})
      if(name MATCHES "^emulated")
        set(labels ${arg_LABELS})
      elseif(backend MATCHES "nccl|pinned")
        list(APPEND labels gpu)
      endif()
      add_test(NAME ${test} COMMAND halayrun -np ${ranks} $<TARGET_FILE:${program}> --gtest_brief=1)
      set_tests_properties(${test} PROPERTIES TIMEOUT 240 SKIP_RETURN_CODE 77 PROCESSORS ${ranks}
                           LABELS "${labels}"
                           ENVIRONMENT "HALAY_TEST_BACKEND=${backend};${arg_ENVIRONMENT}")
    endforeach()
  endforeach()
endfunction()

set(cuda_library test_support $<$<BOOL:${HALAY_WITH_CUDA}>:CUDA::cudart_static>)

if(HALAY_TORCH)
  halay_add_torch_program(torch_tests
                          torch/collectives_test.cpp torch/custom_ops_test.cpp
                          torch/distributed_test.cpp torch/drift_test.cpp torch/gradients_test.cpp
                          torch/loops_test.cpp torch/options_test.cpp torch/overlap_test.cpp
                          torch/replicas_test.cpp torch/sampler_test.cpp
                          torch/sync_batch_norm_test.cpp torch/tensors_test.cpp
                          torch/training_test.cpp)
  # A target of its own, since the build under AddressSanitizer takes its object too.
  add_library(torch_memory_tests OBJECT torch/memory_test.cpp)
  target_link_libraries(torch_memory_tests PRIVATE halay::torch GTest::gtest)
  target_link_libraries(torch_tests PRIVATE torch_memory_tests test_ranks ${cuda_library})
  if(HALAY_WITH_CUDA)
    target_sources(torch_tests PRIVATE torch/streams_test.cpp)
  endif()
  if(TARGET halay-bench)
    target_sources(torch_tests PRIVATE torch/bench_cases_test.cpp
                   ${PROJECT_SOURCE_DIR}/benchmarks/bare_mpi.cpp
                   ${PROJECT_SOURCE_DIR}/benchmarks/cases.cpp)
  endif()
  halay_add_rank_tests(torch torch_tests BACKENDS shm mpi nccl RANKS 1 2 3 4 LABELS conformance)
  halay_add_rank_tests(torch torch_tests BACKENDS hosts pinned RANKS 3 LABELS conformance)
  halay_add_rank_tests(torch.uncached torch_tests BACKENDS shm RANKS 3 LABELS conformance
                       ENVIRONMENT HALAY_CACHE_CAPACITY=0 GTEST_FILTER=*Join*)
endif()

# For what follows, which compiles faster so. LibTorch's precompiled header fixes the level above.
add_compile_options(-O1)

add_library(test_values STATIC support/values.cpp)
target_include_directories(test_values PUBLIC ${PROJECT_SOURCE_DIR}/runtime/include)
add_library(test_support STATIC support/$<IF:$<BOOL:${HALAY_WITH_CUDA}>,gpu,no_gpu>.cpp)
target_link_libraries(test_support PUBLIC test_values halay_job
                      $<$<BOOL:${HALAY_WITH_CUDA}>:CUDA::toolkit>)
add_library(test_no_gpu OBJECT EXCLUDE_FROM_ALL support/no_gpu.cpp)  # So that lint sees it.
add_library(test_ranks OBJECT support/ranks.cpp)
target_link_libraries(test_ranks PUBLIC test_support GTest::gtest MPI::MPI_CXX)

# The stand-in for CUDA and NCCL, with the product's kernels compiled for the host.
function(halay_add_emulator target)
  set(sources cuda.cpp kernels.cpp machine.cpp memory.cpp nccl.cpp ring.cpp stream.cpp)
  list(TRANSFORM sources PREPEND ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/gpu/emulator/)
  add_library(${target} OBJECT ${sources})
  # It has a launch function of its own, in the place of the one in CUDA's header.
  set_source_files_properties(${CMAKE_CURRENT_FUNCTION_LIST_DIR}/gpu/emulator/kernels.cpp
                              PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  target_include_directories(${target} PUBLIC ${PROJECT_SOURCE_DIR}/runtime/include)
  target_include_directories(${target} SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
  target_compile_options(${target} PRIVATE -fno-strict-aliasing -ffp-contract=off)
  target_link_libraries(${target} PUBLIC CUDA::toolkit Threads::Threads)
endfunction()

# Without MPI's ranks.
add_executable(unit_tests
               unit/environment_test.cpp unit/fusion_test.cpp unit/gpu_test.cpp
               unit/hosts_test.cpp unit/launch_monitor_test.cpp
               unit/launch_output_test.cpp unit/launch_plan_test.cpp
               unit/placement_test.cpp
               unit/negotiator_test.cpp unit/operation_table_test.cpp unit/reducer_test.cpp
               unit/timeline_test.cpp unit/tube_test.cpp unit/watchdog_test.cpp)
target_link_libraries(unit_tests PRIVATE halay_core halay_no_gpu halay_launcher test_values
                      GTest::gtest_main nlohmann_json::nlohmann_json)
target_compile_definitions(unit_tests PRIVATE HALAY_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
if(TARGET halay_example_support)
  find_package(ZLIB REQUIRED)
  target_sources(unit_tests PRIVATE unit/example_data_test.cpp)
  target_link_libraries(unit_tests PRIVATE halay_example_data ZLIB::ZLIB)
endif()
gtest_discover_tests(unit_tests TEST_PREFIX unit. DISCOVERY_MODE PRE_TEST
                     PROPERTIES LABELS unit TIMEOUT 120)

# One suite for every back end. "hosts" is shared memory within pretended hosts and MPI between them.
set(conformance_sources conformance/collectives_test.cpp conformance/errors_test.cpp
    conformance/fixture.cpp conformance/join_test.cpp conformance/ordering_test.cpp
    conformance/parts_test.cpp conformance/results_test.cpp conformance/sets_test.cpp
    conformance/stress_test.cpp conformance/trial.cpp)
if(HALAY_WITH_CUDA)
  list(APPEND conformance_sources conformance/streams_test.cpp)
endif()
add_executable(conformance_tests ${conformance_sources})
target_link_libraries(conformance_tests PRIVATE halay::runtime test_ranks ${cuda_library})
halay_add_rank_tests(conformance conformance_tests BACKENDS shm mpi nccl RANKS 1 2 3 4)
halay_add_rank_tests(conformance conformance_tests BACKENDS hosts RANKS 3 4 5)
halay_add_rank_tests(conformance conformance_tests BACKENDS pinned RANKS 2 3)
add_executable(huge_tests conformance/huge_test.cpp)
target_link_libraries(huge_tests PRIVATE halay::runtime test_ranks ${cuda_library})
halay_add_rank_tests(huge huge_tests BACKENDS shm mpi hosts nccl pinned RANKS 3)

# Whole jobs, seen from outside.
set(scenario_sources jobs/membership_scenarios.cpp jobs/scenarios.cpp jobs/timeline_scenarios.cpp)
add_executable(scenario ${scenario_sources})
target_link_libraries(scenario PRIVATE halay::runtime MPI::MPI_CXX)
add_library(test_jobs STATIC jobs/job.cpp)
target_include_directories(test_jobs PUBLIC ${PROJECT_SOURCE_DIR}/runtime/include)
target_compile_definitions(test_jobs PUBLIC HALAY_BIN="${PROJECT_BINARY_DIR}/bin"
                           HALAY_SOURCE_DIR="${PROJECT_SOURCE_DIR}"
                           HALAY_MPIRUN="${HALAY_MPIRUN}" HALAY_SCENARIO="$<TARGET_FILE:scenario>")
target_link_libraries(test_jobs PUBLIC GTest::gtest_main nlohmann_json::nlohmann_json)
add_executable(job_tests jobs/faults_test.cpp jobs/hangs_test.cpp jobs/launcher_test.cpp
               jobs/lifetime_test.cpp jobs/membership_test.cpp jobs/timeline_test.cpp)
if(TARGET halay_example_support)
  target_sources(job_tests PRIVATE jobs/benchmarks_test.cpp jobs/examples_test.cpp
                 ${PROJECT_SOURCE_DIR}/benchmarks/workload_list.cpp)
endif()
target_compile_definitions(job_tests PRIVATE HALAY_WITH_NCCL=$<BOOL:${HALAY_WITH_NCCL}>)
target_link_libraries(job_tests PRIVATE halay_launcher halay_job test_jobs)
add_library(faulty_system MODULE jobs/faulty_system.cpp)
target_compile_definitions(job_tests PRIVATE HALAY_FAULTY_SYSTEM="$<TARGET_FILE:faulty_system>")
add_subdirectory(report)
add_subdirectory(hosts)
# Alone, since a run that shares its cores with other tests is not a healthy one. The benchmark's
# thousands of MPI round trips would each wait for a turn on a core.
set(alone Findings.*:Bench.FindsTheRuntimesMemory*)
gtest_discover_tests(job_tests TEST_PREFIX jobs. DISCOVERY_MODE PRE_TEST TEST_FILTER -${alone}
                     PROPERTIES LABELS jobs TIMEOUT 600 PROCESSORS 2)
gtest_discover_tests(job_tests TEST_PREFIX jobs. DISCOVERY_MODE PRE_TEST TEST_FILTER ${alone}
                     PROPERTIES LABELS jobs TIMEOUT 300 RUN_SERIAL ON)

if(HALAY_WITH_NCCL)
  add_subdirectory(gpu)
endif()
if(HALAY_WITH_PYTHON)
  add_subdirectory(python)
endif()

# The runtime again under each sanitizer, with the conformance suite and the Threads scenarios.
option(HALAY_SANITIZER_TESTS "Also test under ThreadSanitizer and AddressSanitizer" ON)
function(halay_add_sanitizer_tests name flags options)
  halay_add_timeline(${name}_timeline)
  halay_add_runtime_objects(${name}_core ${name}_timeline MPI::MPI_CXX)
  add_executable(${name}_conformance ${conformance_sources} support/ranks.cpp)
  add_executable(${name}_scenario ${scenario_sources})
  get_target_property(kernels ${name}_core HALAY_KERNELS)
  set(gpu halay_no_gpu)
  set(copies ${name}_timeline ${name}_core ${kernels} ${name}_conformance ${name}_scenario)
  if(HALAY_WITH_NCCL)
    halay_add_gpu_library(${name}_gpu ${name}_core)
    halay_add_emulator(${name}_emulator)
    set(gpu ${name}_gpu ${name}_emulator)
    list(APPEND copies ${gpu})
  endif()
  foreach(target IN LISTS copies)
    target_compile_options(${target} PRIVATE ${flags} -g1 -D_GLIBCXX_ASSERTIONS)
    target_link_options(${target} PRIVATE ${flags})
  endforeach()
  target_link_libraries(${name}_conformance PRIVATE ${name}_core ${gpu} test_support GTest::gtest
                        $<$<NOT:$<BOOL:${HALAY_WITH_NCCL}>>:${cuda_library}>)
  target_link_libraries(${name}_scenario PRIVATE ${name}_core halay_no_gpu)

  # PMIx's default store wants an address that the sanitizers have taken.
  list(APPEND options PMIX_MCA_gds=hash)
  halay_add_rank_tests(${name} ${name}_conformance BACKENDS shm mpi hosts RANKS 3
                       LABELS sanitizer ENVIRONMENT ${options})
  if(HALAY_WITH_NCCL)
    halay_add_rank_tests(emulated.${name} ${name}_conformance BACKENDS nccl pinned RANKS 3
                         LABELS sanitizer gpu-emulated
                         ENVIRONMENT ${options} "GTEST_FILTER=*/Default:Gpu/*-*Outgrow*")
  endif()
  add_test(NAME ${name}.can_fail COMMAND halayrun -np 2 $<TARGET_FILE:${name}_scenario> free-in-flight)
  set_tests_properties(${name}.can_fail PROPERTIES TIMEOUT 60 LABELS "${name};sanitizer"
                       ENVIRONMENT "${options}"
                       PASS_REGULAR_EXPRESSION "Sanitizer: (data race|heap-use-after-free).*halay::")
  add_test(NAME ${name}.jobs COMMAND job_tests --gtest_filter=Threads.*)
  set_tests_properties(${name}.jobs PROPERTIES TIMEOUT 300 PROCESSORS 2 LABELS "${name};sanitizer"
                       ENVIRONMENT "HALAY_TEST_SCENARIO=$<TARGET_FILE:${name}_scenario>;${options}")
endfunction()
if(HALAY_SANITIZER_TESTS)
  set(support ${CMAKE_CURRENT_SOURCE_DIR}/support)
  halay_add_sanitizer_tests(tsan -fsanitize=thread
                            "TSAN_OPTIONS=halt_on_error=1:suppressions='${support}/tsan.supp'")
  halay_add_sanitizer_tests(asan "-fsanitize=address,undefined;-fno-sanitize-recover=all"
                            "LSAN_OPTIONS=print_suppressions=0:suppressions='${support}/lsan.supp'")
  if(HALAY_TORCH)
    # The program's own copy of the runtime comes before the library's, so each read of a tensor by
    # the runtime is checked.
    add_executable(asan_torch support/ranks.cpp $<TARGET_OBJECTS:torch_memory_tests>)
    target_link_options(asan_torch PRIVATE -fsanitize=address,undefined)
    target_link_libraries(asan_torch PRIVATE asan_core halay_no_gpu halay::torch GTest::gtest
                          ${cuda_library})
    halay_add_rank_tests(asan.torch asan_torch BACKENDS shm RANKS 3 LABELS asan sanitizer
                         ENVIRONMENT PMIX_MCA_gds=hash ASAN_OPTIONS=detect_leaks=0)
  endif()
  # Under AddressSanitizer, GCC 15 takes minutes to optimize this one file.
  set_source_files_properties(${PROJECT_SOURCE_DIR}/runtime/negotiation/negotiator.cpp PROPERTIES
                              COMPILE_OPTIONS $<$<STREQUAL:$<TARGET_PROPERTY:NAME>,asan_core>:-O0>)
endif()

if(HALAY_TORCH)
  add_test(NAME install COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/install/check ${PROJECT_BINARY_DIR})
  set_tests_properties(install PROPERTIES TIMEOUT 600 LABELS install
                       ENVIRONMENT "CXX=${CMAKE_CXX_COMPILER};CMAKE=${CMAKE_COMMAND}")
endif()
