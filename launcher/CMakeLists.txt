# It links no MPI: it only runs mpirun, and must start fast as each rank's wrapper.
add_library(halay_launcher STATIC command.cpp launch.cpp placement.cpp wrap.cpp)
target_include_directories(halay_launcher PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(halay_launcher PUBLIC halay_job)
cmake_path(GET MPIEXEC_EXECUTABLE PARENT_PATH mpi_bin)
find_program(HALAY_MPIRUN NAMES mpirun mpiexec HINTS ${mpi_bin} NO_DEFAULT_PATH)
target_compile_definitions(halay_launcher PRIVATE HALAY_MPIRUN="${HALAY_MPIRUN}")

add_executable(halayrun main.cpp)
target_compile_definitions(halayrun PRIVATE HALAY_VERSION="${PROJECT_VERSION}"
                           HALAY_RUNTIME="$<TARGET_SONAME_FILE_NAME:halay_runtime>")
target_link_libraries(halayrun PRIVATE halay_launcher CLI11::CLI11 ${CMAKE_DL_LIBS})
set_target_properties(halayrun PROPERTIES BUILD_RPATH ${CMAKE_LIBRARY_OUTPUT_DIRECTORY})
add_dependencies(halayrun halay_runtime)
install(TARGETS halayrun)
add_dependencies(halay_programs halayrun halay_runtime)
