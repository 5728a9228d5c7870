# MPI's own collectives, to measure against. They are a module, so that the programs run without MPI.
add_library(halay_bench_mpi MODULE bare_mpi_module.cpp)
set_target_properties(halay_bench_mpi PROPERTIES CXX_VISIBILITY_PRESET hidden)
target_include_directories(halay_bench_mpi PRIVATE ${PROJECT_SOURCE_DIR} ../runtime/include)
target_link_libraries(halay_bench_mpi PRIVATE halay_mpi_headers)
install(TARGETS halay_bench_mpi LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
add_library(halay_bare_mpi STATIC bare_mpi.cpp)
target_include_directories(halay_bare_mpi PRIVATE ../runtime/include)
target_link_libraries(halay_bare_mpi PRIVATE halay_support)
add_dependencies(halay_bare_mpi halay_bench_mpi)

if(HALAY_EXAMPLES)
  add_executable(halay-scale scale.cpp)
  target_link_libraries(halay-scale PRIVATE halay_core halay_mpi halay_no_gpu halay_command_line)
  add_dependencies(halay_programs halay-scale)
endif()

if(HALAY_EXAMPLES AND HALAY_WITH_NCCL)
  # It launches the kernels itself too, so it takes the runtime's objects.
  add_executable(halay-gpu-bench gpu.cpp timing.cpp workload_list.cpp)
  target_link_libraries(halay-gpu-bench PRIVATE halay_core halay_mpi halay_gpu halay_kernels
                        halay_command_line halay_bare_mpi NCCL::nccl CUDA::cudart_static)
  install(TARGETS halay-gpu-bench)
  add_dependencies(halay_programs halay-gpu-bench)
endif()

if(NOT HALAY_TORCH OR NOT HALAY_BENCH)
  return()
endif()
# The reports need no LibTorch: workloads.h and cases.h hide the tensors from them.
add_library(halay_bench_reports OBJECT
            bench.cpp chart.cpp costs.cpp points.cpp suite.cpp sweep.cpp timing.cpp
            tuning.cpp workload_list.cpp)
target_link_libraries(halay_bench_reports PUBLIC halay_example_program
                      PRIVATE halay_bare_mpi nlohmann_json::nlohmann_json)
halay_add_torch_program(halay-bench cases.cpp workloads.cpp)
target_link_libraries(halay-bench PRIVATE halay_bench_reports)
install(TARGETS halay-bench)
add_dependencies(halay_programs halay-bench)

halay_add_torch_program(halay-hold-up-rank hold_up_rank.cpp)
set_target_properties(halay-hold-up-rank PROPERTIES EXCLUDE_FROM_ALL ON)
