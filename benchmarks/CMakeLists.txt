halay_add_torch_program(halay-versus-mpi versus_mpi.cpp)
target_link_libraries(halay-versus-mpi PRIVATE halay_example_support MPI::MPI_CXX)
add_dependencies(halay_programs halay-versus-mpi)
