if(HALAY_EXAMPLES)
  add_executable(halay-scale scale.cpp)
  target_link_libraries(halay-scale PRIVATE halay_core halay_mpi halay_no_gpu halay_command_line)
  add_dependencies(halay_programs halay-scale)
endif()

if(HALAY_EXAMPLES AND HALAY_WITH_NCCL)
  # It launches the kernels itself too, so it takes the runtime's objects.
  add_executable(halay-gpu-bench gpu.cpp timing.cpp workload_list.cpp)
  target_link_libraries(halay-gpu-bench PRIVATE halay_core halay_mpi halay_gpu halay_kernels
                        halay_command_line MPI::MPI_CXX NCCL::nccl CUDA::cudart_static)
  install(TARGETS halay-gpu-bench)
  add_dependencies(halay_programs halay-gpu-bench)
endif()

if(NOT HALAY_TORCH OR NOT HALAY_BENCH)
  return()
endif()
# The reports need no LibTorch: workloads.h and cases.h hide the tensors from them.
add_library(halay_bench_reports OBJECT
            bare_mpi.cpp bench.cpp chart.cpp costs.cpp points.cpp suite.cpp sweep.cpp timing.cpp
            tuning.cpp workload_list.cpp)
target_link_libraries(halay_bench_reports PUBLIC halay_example_program
                      PRIVATE MPI::MPI_CXX nlohmann_json::nlohmann_json)
halay_add_torch_program(halay-bench cases.cpp workloads.cpp)
target_link_libraries(halay-bench PRIVATE halay_bench_reports)
install(TARGETS halay-bench)
add_dependencies(halay_programs halay-bench)
