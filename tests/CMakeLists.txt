find_package(GTest REQUIRED)
include(GoogleTest)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
include_directories(${PROJECT_SOURCE_DIR})

# The properties of a test that keeps the cores busy. These start first, and all count for three of
# the four places that ./dev gives ctest for each core. So one follows another, while the tests that
# mostly wait share the remaining places, and neither kind is left to run alone at the end.
set(busy PROCESSORS 3 COST 50)
set(busy_and_long PROCESSORS 3 COST 100)
# Two of these together would leave the cores partly idle.
set(half_busy PROCESSORS 3 COST 200 RESOURCE_LOCK half_busy)

# A lone rank has a thread for each core, and they would spin for each other on cores that are taken.
set(threads_that_sleep OMP_WAIT_POLICY=passive)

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
      set(environment HALAY_TEST_BACKEND=${backend} ${arg_ENVIRONMENT})
      if(ranks EQUAL 1)
        list(APPEND environment ${threads_that_sleep})
      endif()
      add_test(NAME ${test} COMMAND halayrun -np ${ranks} $<TARGET_FILE:${program}> --gtest_brief=1)
      set_tests_properties(${test} PROPERTIES TIMEOUT 240 SKIP_RETURN_CODE 77 ${busy}
                           LABELS "${labels}" ENVIRONMENT "${environment}")
    endforeach()
  endforeach()
endfunction()

# The same for ranks that are threads of one process: NAME.threads.<back end>.<ranks>. It also
# registers the random jobs with faults, as NAME.simulation.
function(halay_add_thread_tests name program ranks)
  cmake_parse_arguments(PARSE_ARGV 3 arg "" "" "BACKENDS;LABELS;ENVIRONMENT")
  foreach(backend IN LISTS arg_BACKENDS)
    set(test ${name}.threads.${backend}.${ranks})
    add_test(NAME ${test} COMMAND ${program} --gtest_brief=1 --gtest_filter=Tuned/*)
    set_tests_properties(${test} PROPERTIES TIMEOUT 400 ${busy} LABELS "${name};${arg_LABELS}"
        ENVIRONMENT "HALAY_TEST_BACKEND=${backend};HALAY_TEST_THREADS=${ranks};${arg_ENVIRONMENT}")
  endforeach()
  add_test(NAME ${name}.simulation COMMAND ${program} --gtest_brief=1 --gtest_filter=Simulation.*)
  set_tests_properties(${name}.simulation PROPERTIES TIMEOUT 400 ${busy}
                       LABELS "${name};${arg_LABELS}" ENVIRONMENT "${arg_ENVIRONMENT}")
endfunction()

set(cuda_library test_support $<$<BOOL:${HALAY_WITH_CUDA}>:CUDA::cudart_static>)

if(HALAY_TORCH)
  add_subdirectory(torch)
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
target_link_libraries(test_ranks PUBLIC test_support GTest::gtest)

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

add_subdirectory(unit)
add_subdirectory(conformance)
add_subdirectory(jobs)
add_subdirectory(report)
add_subdirectory(hosts)
if(HALAY_WITH_NCCL)
  add_subdirectory(gpu)
endif()
add_subdirectory(elastic)
if(HALAY_WITH_PYTHON)
  add_subdirectory(python)
endif()

add_subdirectory(sanitizers)

if(HALAY_TORCH)
  add_subdirectory(install)
endif()
