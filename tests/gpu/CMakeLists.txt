# On real GPUs. Without one, these report themselves skipped.
add_executable(kernel_tests kernels_test.cpp)
target_link_libraries(kernel_tests PRIVATE halay_kernels halay_gpu halay_core halay_mpi test_support
                      GTest::gtest NCCL::nccl CUDA::cudart_static)
add_test(NAME kernels COMMAND kernel_tests)
set_tests_properties(kernels PROPERTIES LABELS gpu SKIP_RETURN_CODE 77 TIMEOUT 240)

# On emulated ones: the objects of the same programs and of the product, with other libraries.
halay_add_emulator(emulator)
function(halay_add_emulated name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE halay_core halay_mpi halay_gpu emulator test_support GTest::gtest
                        MPI::MPI_CXX)
endfunction()
function(halay_add_emulated_tests name program)
  # Device memory comes from malloc, which would otherwise fetch fresh pages for each large block.
  set(keep_pages GLIBC_TUNABLES=glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=1073741824)
  halay_add_rank_tests(emulated.${name} ${program} LABELS gpu-emulated ENVIRONMENT ${keep_pages} ${ARGN})
endfunction()

halay_add_emulated(emulated_conformance $<TARGET_OBJECTS:conformance_tests> $<TARGET_OBJECTS:test_ranks>)
halay_add_emulated_tests(conformance emulated_conformance BACKENDS nccl pinned RANKS 1 2 3)
# On one card, as tests/gpu/check runs it, and with a nonblocking communicator.
halay_add_emulated_tests(one_card emulated_conformance BACKENDS nccl RANKS 2
                         ENVIRONMENT HALAY_EMULATED_GPUS=1 HALAY_EMULATED_SEED=2
                                     NCCL_COMM_BLOCKING=0 HALAY_EMULATED_IN_PROGRESS=100
                                     GTEST_FILTER=Gpu/*)

halay_add_emulated(emulated_huge $<TARGET_OBJECTS:huge_tests> $<TARGET_OBJECTS:test_ranks>)
halay_add_emulated_tests(huge emulated_huge BACKENDS nccl pinned RANKS 3)

halay_add_emulated(emulated_kernels $<TARGET_OBJECTS:kernel_tests>)
add_test(NAME emulated.kernels COMMAND emulated_kernels)
set_tests_properties(emulated.kernels PROPERTIES LABELS gpu-emulated TIMEOUT 120)

# LibTorch's CUDA build has the device already. The program's own copy of the runtime comes before
# the library's, also for the calls from halay::torch.
if(HALAY_TORCH AND NOT TARGET torch_cuda AND Torch_VERSION VERSION_GREATER_EQUAL 2.11)
  add_library(emulated_torch_device OBJECT emulator/torch_batch_norm.cpp emulator/torch_device.cpp
              emulator/torch_kernels.cpp)
  halay_use_torch(emulated_torch_device)
  target_link_libraries(emulated_torch_device PRIVATE emulator test_support)
  target_compile_options(emulated_torch_device PRIVATE -O3)  # That of the precompiled header.
  add_executable(emulated_phases $<TARGET_OBJECTS:phases_worker>)
  add_executable(emulated_trainer $<TARGET_OBJECTS:elastic_trainer>)
  foreach(worker emulated_phases emulated_trainer)
    target_link_libraries(${worker} PRIVATE emulated_torch_device halay::torch halay_core
                          halay_mpi halay_gpu emulator test_support)
  endforeach()
  halay_add_torch_program(emulated_torch steady_state_test.cpp
                          ${PROJECT_SOURCE_DIR}/benchmarks/workload_list.cpp)
  target_compile_options(emulated_torch PRIVATE -O3)
  target_link_libraries(emulated_torch PRIVATE emulated_torch_device)
  target_sources(emulated_torch PRIVATE $<TARGET_OBJECTS:torch_tests>
                 $<TARGET_OBJECTS:torch_memory_tests> $<TARGET_OBJECTS:test_ranks>)
  target_link_libraries(emulated_torch PRIVATE halay_core halay_mpi halay_gpu emulator test_support GTest::gtest
                        $<TARGET_NAME_IF_EXISTS:halay_bare_mpi>)
  halay_add_emulated_tests(torch emulated_torch BACKENDS nccl pinned RANKS 3)
  set_tests_properties(emulated.torch.nccl.3 emulated.torch.pinned.3 PROPERTIES ${half_busy})
  # One of these needs two ranks.
  halay_add_emulated_tests(torch emulated_torch BACKENDS nccl RANKS 2
                           ENVIRONMENT GTEST_FILTER=SteadyState.*)
else()
  add_test(NAME emulated.torch COMMAND ${CMAKE_COMMAND} -E echo "Skipped: needs a CPU build of LibTorch 2.11 or later")
  set_tests_properties(emulated.torch PROPERTIES LABELS gpu-emulated SKIP_REGULAR_EXPRESSION Skipped)
endif()

halay_add_emulated(gpu_scenario scenarios.cpp $<TARGET_OBJECTS:halay_build_report>)
# An object that is given first keeps the linker from taking its namesake from the library.
halay_add_emulated(gpu_scenario_without_nccl ${PROJECT_SOURCE_DIR}/runtime/backends/gpu/nccl/no_nccl.cpp
                   $<TARGET_OBJECTS:gpu_scenario> $<TARGET_OBJECTS:halay_build_report>)
add_executable(gpu_job_tests jobs_test.cpp)
target_compile_definitions(gpu_job_tests PRIVATE HALAY_GPU_SCENARIO="$<TARGET_FILE:gpu_scenario>"
    HALAY_GPU_SCENARIO_WITHOUT_NCCL="$<TARGET_FILE:gpu_scenario_without_nccl>")
target_link_libraries(gpu_job_tests PRIVATE halay_launcher test_jobs)
if(TARGET halay-gpu-bench)
  halay_add_emulated(emulated_bench $<TARGET_OBJECTS:halay-gpu-bench>)
  target_link_libraries(emulated_bench PRIVATE halay_bare_mpi halay_command_line)
  target_compile_definitions(gpu_job_tests PRIVATE HALAY_GPU_BENCH="$<TARGET_FILE:emulated_bench>")
endif()
gtest_discover_tests(gpu_job_tests TEST_PREFIX emulated.jobs. DISCOVERY_MODE PRE_TEST
                     PROPERTIES LABELS gpu-emulated TIMEOUT 300)

# Applies planted_bugs/NAME.patch to a copy of one of the product's files. The conformance suite must
# then fail, with output that matches `symptom`. Further arguments are variables for it.
function(halay_add_planted_bug name file symptom)
  set(source ${PROJECT_SOURCE_DIR}/runtime/backends/gpu/${file})
  set(patch ${CMAKE_CURRENT_SOURCE_DIR}/planted_bugs/${name}.patch)
  set(copy ${CMAKE_CURRENT_BINARY_DIR}/${name}.cpp)
  add_custom_command(OUTPUT ${copy} DEPENDS ${source} ${patch}
                     COMMAND patch --quiet --batch --output ${copy} ${source} ${patch})
  halay_add_emulated(planted_${name} ${copy} $<TARGET_OBJECTS:conformance_tests>
                     $<TARGET_OBJECTS:test_ranks>)
  add_test(NAME emulated.can_fail.${name} COMMAND halayrun -np 3 $<TARGET_FILE:planted_${name}>
           --gtest_filter=Gpu/*)
  set_tests_properties(emulated.can_fail.${name} PROPERTIES LABELS gpu-emulated TIMEOUT 240
                       ENVIRONMENT "HALAY_TEST_BACKEND=nccl;${ARGN}" PASS_REGULAR_EXPRESSION "${symptom}")
endfunction()

set(wrong_or_freed "FAILED: |emulated GPU: [^\n]* (is freed|uses it)")
halay_add_planted_bug(no_wait_for_the_producer cuda/stream.cpp "${wrong_or_freed}")
halay_add_planted_bug(no_wait_for_the_result cuda/stream.cpp "${wrong_or_freed}")
halay_add_planted_bug(tensors_freed_early cuda/stream.cpp
                      "let go before the device was done|emulated GPU: [^\n]* (is freed|uses it)")
halay_add_planted_bug(no_set_device cuda/device.cpp "makes a second context")
halay_add_planted_bug(no_wait_for_nccl nccl/connection.cpp "emulated GPU: [^\n]* in progress"
                      NCCL_COMM_BLOCKING=0)
halay_add_planted_bug(no_wait_for_the_launch nccl/connection.cpp "FAILED: |emulated GPU: ")
halay_add_planted_bug(sets_in_no_order gpu_backend.cpp "are not ordered on the device")
halay_add_planted_bug(calls_that_differ nccl/connection.cpp "ncclBroadcast[^\n]* meets rank")
