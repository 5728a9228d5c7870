# It links no MPI: it only runs mpirun, and must start fast as each rank's wrapper.
add_library(halay_launcher STATIC
            base/descriptor.cpp base/failure.cpp base/process.cpp
            base/signal_queue.cpp base/sockets.cpp base/strings.cpp
            hosts/host_list.cpp hosts/network.cpp hosts/probe.cpp hosts/slurm.cpp hosts/ssh.cpp
            hosts/discovery.cpp cli/elastic_options.cpp cli/seconds.cpp
            cli/config_file.cpp cli/horovod_flags.cpp cli/input_file.cpp cli/options.cpp
            placement/binding.cpp placement/core_share.cpp placement/machine.cpp
            output/async_writer.cpp output/console.cpp output/job_timeline.cpp output/rank_files.cpp
            channel/connection.cpp channel/hub.cpp channel/store_server.cpp channel/uplink.cpp
            supervise/rank_process.cpp supervise/rank_streams.cpp supervise/runtime_socket.cpp
            supervise/peer_probe.cpp supervise/rank_setup.cpp supervise/runtime_watch.cpp
            supervise/supervisor.cpp supervise/supervisor_config.cpp supervise/timeline_observer.cpp
            spawn/plan.cpp spawn/mpirun/command.cpp spawn/mpirun/messages.cpp
            spawn/mpirun/installation.cpp spawn/mpirun/mpi_args.cpp spawn/mpirun/mpirun.cpp
            spawn/direct/daemon.cpp spawn/direct/direct.cpp spawn/direct/rank_variables.cpp
            spawn/direct/daemon_start.cpp
            job/job_signals.cpp job/preparation.cpp job/spawner_choice.cpp
            job/grace_period.cpp job/launch.cpp job/monitor.cpp job/rank_states.cpp job/relay.cpp
            job/caller_link.cpp job/conclusion.cpp job/running_job.cpp job/waits.cpp
            elastic/change_log.cpp elastic/coordinator.cpp elastic/failure_streak.cpp
            elastic/founders.cpp elastic/partitions.cpp elastic/slot_pool.cpp
            elastic/deadlines.cpp elastic/round.cpp elastic/worker.cpp elastic/worker_table.cpp
            elastic/loop/daemons.cpp elastic/loop/elastic_job.cpp elastic/loop/launch_elastic.cpp)
target_include_directories(halay_launcher PUBLIC ${PROJECT_SOURCE_DIR})
# Before 0.8, yaml-cpp's target had no namespace.
target_link_libraries(halay_launcher PUBLIC halay_job nlohmann_json::nlohmann_json
                      PRIVATE halay_text_file halay_timeline halay_command_line Threads::Threads
                      $<IF:$<TARGET_EXISTS:yaml-cpp::yaml-cpp>,yaml-cpp::yaml-cpp,yaml-cpp>)
cmake_path(GET MPIEXEC_EXECUTABLE PARENT_PATH mpi_bin)
# Debian has several in one folder, such as mpirun.mpich beside mpiexec.mpich.
cmake_path(GET MPIEXEC_EXECUTABLE EXTENSION flavour)
find_program(HALAY_MPIRUN NAMES mpirun${flavour} mpiexec${flavour} HINTS ${mpi_bin} NO_DEFAULT_PATH)
include(CheckCXXSymbolExists)
function(halay_find_mpi_family)
  set(CMAKE_REQUIRED_LIBRARIES MPI::MPI_CXX)
  set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
  check_cxx_symbol_exists(OPEN_MPI mpi.h HALAY_WITH_OPEN_MPI)
endfunction()
halay_find_mpi_family()
target_compile_definitions(halay_launcher PRIVATE HALAY_MPIRUN="$<$<BOOL:${HALAY_MPIRUN}>:${HALAY_MPIRUN}>"
                           HALAY_WITH_OPEN_MPI=$<BOOL:${HALAY_WITH_OPEN_MPI}>
                           HALAY_VERSION="${PROJECT_VERSION}")
target_compile_options(halay_launcher PRIVATE -O1)  # Compiles in half the time.

add_executable(halayrun main.cpp)
target_compile_definitions(halayrun PRIVATE HALAY_RUNTIME="$<TARGET_SONAME_FILE_NAME:halay_runtime>")
target_link_libraries(halayrun PRIVATE halay_launcher ${CMAKE_DL_LIBS})
set_target_properties(halayrun PROPERTIES BUILD_RPATH ${CMAKE_LIBRARY_OUTPUT_DIRECTORY})
add_dependencies(halayrun halay_runtime)
install(TARGETS halayrun)
add_dependencies(halay_programs halayrun halay_runtime)
