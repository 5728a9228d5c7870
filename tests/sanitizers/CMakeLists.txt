# The runtime again under each sanitizer, with the conformance suite and the Threads scenarios.
option(HALAY_SANITIZER_TESTS "Also test under ThreadSanitizer and AddressSanitizer" ON)
function(halay_add_sanitizer_tests name flags options)
  halay_add_timeline(${name}_timeline)
  halay_add_runtime_objects(${name}_core ${name}_timeline)
  halay_add_mpi_transport(${name}_mpi)
  target_link_libraries(${name}_core PUBLIC ${name}_mpi MPI::MPI_CXX)
  add_executable(${name}_conformance ${conformance_sources} ../support/ranks.cpp)
  add_executable(${name}_scenario ${scenario_sources})
  get_target_property(kernels ${name}_core HALAY_KERNELS)
  set(gpu halay_no_gpu)
  set(copies ${name}_timeline ${name}_core ${name}_mpi ${name}_mpi_module ${kernels}
      ${name}_conformance ${name}_scenario)
  if(HALAY_WITH_NCCL)
    halay_add_gpu_library(${name}_gpu ${name}_core)
    halay_add_emulator(${name}_emulator)
    set(gpu ${name}_gpu ${name}_emulator)
    list(APPEND copies ${gpu})
  endif()
  foreach(target IN LISTS copies)
    # Without the build folder's path in the debug information, clones share ccache's objects.
    target_compile_options(${target} PRIVATE ${flags} -g1 -D_GLIBCXX_ASSERTIONS
                                             -fdebug-prefix-map=${PROJECT_BINARY_DIR}=.)
    target_link_options(${target} PRIVATE ${flags})
  endforeach()
  target_link_libraries(${name}_conformance PRIVATE ${name}_core ${gpu} test_support GTest::gtest
                        $<$<NOT:$<BOOL:${HALAY_WITH_NCCL}>>:${cuda_library}>)
  target_link_libraries(${name}_scenario PRIVATE ${name}_core halay_no_gpu)

  # PMIx's default store wants an address that the sanitizers have taken.
  list(APPEND options PMIX_MCA_gds=hash)
  halay_add_rank_tests(${name} ${name}_conformance BACKENDS shm mpi hosts RANKS 3
                       LABELS sanitizer ENVIRONMENT ${options})
  if(name STREQUAL asan AND HALAY_WITH_UCX)
    halay_add_rank_tests(asan.ucx asan_conformance BACKENDS hosts RANKS 3 LABELS asan sanitizer
                         ENVIRONMENT ${options} HALAY_TEST_STORE=1 GTEST_FILTER=*/Default)
  endif()
  # Pretended hosts use every CPU back end but one host's allreduce in shared memory.
  set(on_threads "")
  if(name STREQUAL tsan)
    set(on_threads hosts)
  endif()
  halay_add_thread_tests(${name} ${name}_conformance 3 BACKENDS ${on_threads} LABELS sanitizer
                         ENVIRONMENT ${options})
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
  set_tests_properties(${name}.jobs PROPERTIES TIMEOUT 300 ${half_busy} LABELS "${name};sanitizer"
                       ENVIRONMENT "HALAY_TEST_SCENARIO=$<TARGET_FILE:${name}_scenario>;${options}")
endfunction()
if(HALAY_SANITIZER_TESTS)
  set(support ${CMAKE_CURRENT_SOURCE_DIR})
  halay_add_sanitizer_tests(tsan -fsanitize=thread
                            "TSAN_OPTIONS=halt_on_error=1:suppressions='${support}/tsan.supp'")
  halay_add_sanitizer_tests(asan "-fsanitize=address,undefined;-fno-sanitize-recover=all"
                            "LSAN_OPTIONS=print_suppressions=0:suppressions='${support}/lsan.supp'")
  if(HALAY_TORCH)
    # The program's own copy of the runtime comes before the library's, so each read of a tensor by
    # the runtime is checked.
    add_executable(asan_torch ../support/ranks.cpp $<TARGET_OBJECTS:torch_memory_tests>)
    target_link_options(asan_torch PRIVATE -fsanitize=address,undefined)
    target_link_libraries(asan_torch PRIVATE asan_core halay_no_gpu halay::torch GTest::gtest
                          ${cuda_library})
    halay_add_rank_tests(asan.torch asan_torch BACKENDS shm RANKS 3 LABELS asan sanitizer
                         ENVIRONMENT PMIX_MCA_gds=hash ASAN_OPTIONS=detect_leaks=0)
  endif()
endif()
