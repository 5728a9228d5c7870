# The reports need no LibTorch: workloads.h and cases.h hide the tensors from them.
add_library(halay_bench_reports OBJECT
            bare_mpi.cpp bench.cpp costs.cpp suite.cpp sweep.cpp timing.cpp tuning.cpp
            workload_list.cpp)
target_link_libraries(halay_bench_reports PUBLIC halay_example_support
                      PRIVATE CLI11::CLI11 MPI::MPI_CXX nlohmann_json::nlohmann_json)
halay_add_torch_program(halay-bench cases.cpp workloads.cpp)
target_link_libraries(halay-bench PRIVATE halay_bench_reports)
install(TARGETS halay-bench)

add_executable(halay-scale scale.cpp ${PROJECT_SOURCE_DIR}/runtime/nccl/no_nccl.cpp)
target_link_libraries(halay-scale PRIVATE halay_core CLI11::CLI11)

add_dependencies(halay_programs halay-bench halay-scale)
