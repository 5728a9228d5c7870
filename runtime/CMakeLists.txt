# What halayrun shares with the runtime.
add_library(halay_job STATIC core/launch_environment.cpp core/processes.cpp core/resources.cpp
            core/settings.cpp core/supervisor_link.cpp core/types.cpp)
target_include_directories(halay_job PUBLIC include)
target_link_libraries(halay_job PUBLIC halay_support)

# The folders in which the runtime looks for the libraries that the build has found. They may be empty.
if(NOT DEFINED HALAY_MPI_FOLDER)
  set(libmpi ${MPI_CXX_LIBRARIES})
  list(FILTER libmpi INCLUDE REGEX "/libmpi(ch)?\\.so[^/]*$")
  list(POP_FRONT libmpi first_libmpi)
  cmake_path(SET first_libmpi "${first_libmpi}")
  cmake_path(GET first_libmpi PARENT_PATH HALAY_MPI_FOLDER)
endif()
if(NOT DEFINED HALAY_UCX_FOLDER AND UCX_LIBRARY)
  cmake_path(GET UCX_LIBRARY PARENT_PATH HALAY_UCX_FOLDER)
endif()
set(HALAY_MPI_FOLDER "${HALAY_MPI_FOLDER}" PARENT_SCOPE)
set(HALAY_UCX_FOLDER "${HALAY_UCX_FOLDER}" PARENT_SCOPE)

# MPI without its library. A module's calls go to the one that the runtime has loaded before it.
add_library(halay_mpi_headers INTERFACE)
target_include_directories(halay_mpi_headers SYSTEM INTERFACE
                           $<TARGET_PROPERTY:MPI::MPI_CXX,INTERFACE_INCLUDE_DIRECTORIES>)
target_compile_definitions(halay_mpi_headers INTERFACE OMPI_SKIP_MPICXX MPICH_SKIP_MPICXX)

# TARGET_module is libTARGET.so, with all calls of MPI, and TARGET is the part of the runtime that
# loads it. A function, so that the tests can build copies under sanitizers.
function(halay_add_mpi_transport target)
  set(here ${CMAKE_CURRENT_FUNCTION_LIST_DIR})
  set(sources calls.cpp final_meeting.cpp members.cpp module.cpp mpi_bootstrap.cpp mpi_transport.cpp)
  list(TRANSFORM sources PREPEND ${here}/transport/mpi/module/)
  add_library(${target}_module MODULE ${sources} ${here}/transport/bootstrap.cpp)
  set_target_properties(${target}_module PROPERTIES OUTPUT_NAME ${target} DEFINE_SYMBOL ""
                        CXX_VISIBILITY_PRESET hidden)
  target_include_directories(${target}_module PRIVATE ${here}/include)
  target_link_libraries(${target}_module PRIVATE halay_support halay_mpi_headers Threads::Threads)
  target_compile_options(${target}_module PRIVATE -fno-plt)  # One jump less in each call of MPI.
  target_link_options(${target}_module PRIVATE LINKER:--exclude-libs,ALL)

  set(sources finalize.cpp job.cpp library.cpp loader.cpp)
  list(TRANSFORM sources PREPEND ${here}/transport/mpi/)
  add_library(${target} STATIC ${sources})
  target_compile_definitions(${target} PRIVATE HALAY_MPI_FOLDER="${HALAY_MPI_FOLDER}"
                             HALAY_MPI_MODULE="lib${target}.so")
  target_link_libraries(${target} PRIVATE halay_job halay_mpi_headers)
  add_dependencies(${target} ${target}_module)
endfunction()

# The runtime without MPI and its GPU back ends, as objects. A function, so that the tests can build
# copies under sanitizers.
function(halay_add_runtime_objects target timeline)
  set(here ${CMAKE_CURRENT_FUNCTION_LIST_DIR})
  set(sources
      core/local_ranks.cpp core/process.cpp core/tree.cpp elastic/assignments.cpp
      transport/allgather.cpp transport/bootstrap.cpp transport/channel.cpp
      transport/fabric.cpp transport/subgroup_transport.cpp
      transport/descriptors.cpp transport/endpoint.cpp transport/lost_peers.cpp
      transport/store/round_transport.cpp transport/store/supervised_transport.cpp
      transport/start_wait.cpp transport/threads/thread_job.cpp
      transport/socket/socket_endpoint.cpp transport/socket/socket_transport.cpp
      transport/socket/stream.cpp transport/store/exchange.cpp transport/store/store_job.cpp
      ipc/doorbell.cpp ipc/host_links.cpp ipc/mailbox.cpp ipc/own_doorbell.cpp
      ipc/ring_connection.cpp ipc/segment.cpp
      ipc/arena.cpp ipc/peer_arenas.cpp ipc/shared_memory.cpp
      negotiation/name_cache.cpp negotiation/negotiator.cpp negotiation/roster.cpp
      negotiation/cargo.cpp negotiation/notes.cpp negotiation/validation.cpp
      health/health_monitor.cpp health/job_wait.cpp health/signals.cpp health/stall_report.cpp
      health/watchdog.cpp
      collectives/allgather.cpp collectives/allreduce.cpp collectives/alltoall.cpp
      collectives/barrier.cpp collectives/broadcast.cpp collectives/fusion.cpp
      collectives/reducescatter.cpp collectives/requests.cpp collectives/rules.cpp
      collectives/allgather_blocks.cpp collectives/alltoall_blocks.cpp collectives/blocks.cpp
      collectives/gather_scatter.cpp collectives/reduce.cpp collectives/reducescatter_blocks.cpp
      collectives/splits.cpp
      point_to_point/matcher.cpp point_to_point/sources.cpp point_to_point/streams.cpp
      backends/chunk_size.cpp backends/chunks.cpp
      backends/adasum/adasum.cpp backends/adasum/cpu_processor.cpp backends/gpu/cuda/choice.cpp
      backends/eager/eager.cpp backends/hierarchical/hierarchical_backend.cpp
      backends/hierarchical/routes.cpp backends/net/net_backend.cpp
      backends/reduce/reducer.cpp backends/shm/flags.cpp backends/shm/plan.cpp
      backends/shm/shm_backend.cpp backends/shm/stripe.cpp backends/shm/striping.cpp
      backends/direct/direct_backend.cpp backends/direct/offer.cpp
      tracing/process_description.cpp tracing/timeline_service.cpp tracing/tracer.cpp
      tracing/worker_timeline.cpp
      engine/backend_set.cpp engine/batches_in_flight.cpp engine/driver.cpp engine/engine.cpp
      engine/executor.cpp engine/hooks.cpp engine/operation_table.cpp engine/pipeline.cpp
      engine/process_set_table.cpp engine/stand_ins.cpp engine/submission_queue.cpp
      engine/unfinished_ops.cpp
      job/announced_store.cpp job/direct_job.cpp job/job_end.cpp job/launcher_choice.cpp
      job/startup.cpp job/subgroup_meeting.cpp
      api/fetch.cpp api/instances.cpp api/launched_job.cpp api/process_sets.cpp api/rounds.cpp
      api/runtime.cpp api/subgroup.cpp api/timeline.cpp api/worker.cpp)
  if(HALAY_WITH_UCX)
    list(APPEND sources transport/ucx/library.cpp transport/ucx/own_files.cpp
         transport/ucx/ucx_endpoint.cpp transport/ucx/ucx_transport.cpp transport/ucx/worker.cpp)
  else()
    list(APPEND sources transport/ucx/no_ucx.cpp)
  endif()
  list(TRANSFORM sources PREPEND ${here}/)
  add_library(${target} OBJECT ${sources})
  if(HALAY_WITH_UCX)
    target_include_directories(${target} SYSTEM PRIVATE ${UCX_INCLUDE_DIR})
    target_compile_definitions(${target} PRIVATE HALAY_UCX_FOLDER="${HALAY_UCX_FOLDER}")
  endif()
  target_include_directories(${target} PUBLIC ${PROJECT_SOURCE_DIR} ${here}/include)
  target_compile_definitions(${target} PRIVATE HALAY_VERSION="${PROJECT_VERSION}")
  target_compile_options(${target} PRIVATE -ffp-contract=off -fno-semantic-interposition)
  target_link_libraries(${target} PUBLIC ${timeline} halay_job Threads::Threads rt ${CMAKE_DL_LIBS})
  target_link_libraries(${target} PRIVATE nlohmann_json::nlohmann_json)

  set(instruction_sets baseline)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    list(APPEND instruction_sets avx2 avx512)
  endif()
  set(avx2_flags -mavx2 -mf16c)
  set(avx512_flags -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  foreach(set IN LISTS instruction_sets)
    add_library(${target}_${set} STATIC ${here}/backends/reduce/kernels.cpp)
    target_include_directories(${target}_${set} PRIVATE ${PROJECT_SOURCE_DIR} ${here}/include)
    target_compile_definitions(${target}_${set} PRIVATE HALAY_INSTRUCTION_SET=${set})
    target_compile_options(${target}_${set} PRIVATE -ffp-contract=off ${${set}_flags})
    target_link_libraries(${target} PUBLIC ${target}_${set})
    set_property(TARGET ${target} APPEND PROPERTY HALAY_KERNELS ${target}_${set})
  endforeach()
endfunction()

# The GPU back ends, less the kernels and the libraries that they call, so that the tests can link
# the same objects to stand-ins.
function(halay_add_gpu_library target core)
  set(sources backends/gpu/no_cuda.cpp backends/gpu/nccl/no_nccl.cpp)
  if(HALAY_WITH_CUDA)
    list(REMOVE_ITEM sources backends/gpu/no_cuda.cpp)
    list(APPEND sources backends/gpu/cuda/device.cpp backends/gpu/gpu.cpp backends/gpu/gpu_backend.cpp backends/gpu/cuda/host_backend.cpp
         backends/gpu/cuda/scratch.cpp backends/gpu/cuda/stream.cpp)
  endif()
  if(HALAY_WITH_NCCL)
    list(REMOVE_ITEM sources backends/gpu/nccl/no_nccl.cpp)
    list(APPEND sources backends/gpu/nccl/connection.cpp backends/gpu/nccl/launch_thread.cpp backends/gpu/nccl/nccl_backend.cpp
         backends/gpu/nccl/plan.cpp)
  endif()
  list(TRANSFORM sources PREPEND ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/)
  add_library(${target} STATIC ${sources})
  target_link_libraries(${target} PUBLIC ${core} $<$<BOOL:${HALAY_WITH_CUDA}>:CUDA::toolkit>)
  if(HALAY_WITH_NCCL)
    target_include_directories(${target} SYSTEM PUBLIC ${NCCL_INCLUDE_DIR})
  endif()
endfunction()

halay_add_mpi_transport(halay_mpi)
halay_add_runtime_objects(halay_core halay_timeline)
halay_add_gpu_library(halay_gpu halay_core)
set_target_properties(halay_gpu PROPERTIES UNITY_BUILD OFF)  # Tests replace single objects of it.

# For programs that take the runtime's objects, and use no GPU.
add_library(halay_no_gpu STATIC EXCLUDE_FROM_ALL backends/gpu/no_cuda.cpp backends/gpu/nccl/no_nccl.cpp)
target_include_directories(halay_no_gpu PRIVATE ${PROJECT_SOURCE_DIR} include)

# So that lint sees it.
add_library(halay_no_ucx OBJECT EXCLUDE_FROM_ALL transport/ucx/no_ucx.cpp)
target_include_directories(halay_no_ucx PRIVATE ${PROJECT_SOURCE_DIR} include)

add_library(halay_build_report OBJECT api/build_report.cpp)
target_link_libraries(halay_build_report PRIVATE halay_core)
target_compile_definitions(halay_build_report PRIVATE HALAY_VERSION="${PROJECT_VERSION}"
                           HALAY_TORCH_VERSION="$<$<BOOL:${HALAY_TORCH}>:${Torch_VERSION}>"
                           HALAY_CUDA_ARCHITECTURES="${HALAY_KERNELS_FOR}")

add_library(halay_runtime SHARED)
add_library(halay::runtime ALIAS halay_runtime)
set_target_properties(halay_runtime PROPERTIES EXPORT_NAME runtime
                      VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
target_sources(halay_runtime PUBLIC FILE_SET HEADERS BASE_DIRS include FILES
               include/halay/cuda.h include/halay/hooks.h include/halay/store.h include/halay/traits.h
               include/halay/error.h include/halay/process_set.h include/halay/runtime.h
               include/halay/rounds.h include/halay/settings.h include/halay/shared_memory.h
               include/halay/holds.h include/halay/timeline.h include/halay/types.h)
target_compile_features(halay_runtime PUBLIC cxx_std_20)
target_link_libraries(halay_runtime PRIVATE halay_core halay_gpu halay_mpi halay_build_report)
target_link_options(halay_runtime PRIVATE LINKER:--no-undefined LINKER:-Bsymbolic-functions)

if(HALAY_WITH_CUDA)
  # The static CUDA runtime loads the driver only when it is first called.
  target_link_libraries(halay_runtime PRIVATE CUDA::cudart_static)
endif()
if(HALAY_WITH_NCCL)
  add_library(halay_kernels OBJECT backends/gpu/nccl/kernels.cu)
  target_include_directories(halay_kernels PRIVATE ${PROJECT_SOURCE_DIR} include)
  # No fused multiply-add, so that a complex product has the CPU's bits.
  target_compile_options(halay_kernels PRIVATE --fmad=false)
  set_target_properties(halay_kernels PROPERTIES CUDA_STANDARD 20 CUDA_RUNTIME_LIBRARY None
                        CUDA_ARCHITECTURES "${HALAY_CUDA_ARCHITECTURES}")
  target_link_libraries(halay_runtime PRIVATE halay_kernels NCCL::nccl)
  # Some linkers do not follow this library's own search path when they link a program to it.
  cmake_path(GET NCCL_LIBRARY PARENT_PATH nccl_folder)
  if(HALAY_PORTABLE)
    set(nccl_folder $<BUILD_INTERFACE:${nccl_folder}>$<INSTALL_INTERFACE:$<INSTALL_PREFIX>/../nvidia/nccl/lib>)
  endif()
  target_link_options(halay_runtime INTERFACE $<HOST_LINK:LINKER:-rpath-link,${nccl_folder}>)
endif()

install(TARGETS halay_runtime EXPORT halay-runtime FILE_SET HEADERS)
install(TARGETS halay_mpi_module LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
