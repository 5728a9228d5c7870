# What the launcher shares with the runtime.
add_library(halay_job STATIC common/job.cpp)
target_include_directories(halay_job PUBLIC ${PROJECT_SOURCE_DIR})

# The runtime without a device back end, as objects. A function, so that the tests can build copies
# under sanitizers.
function(halay_add_runtime_objects target timeline)
  set(here ${CMAKE_CURRENT_FUNCTION_LIST_DIR})
  set(sources
      common/settings.cpp common/text.cpp common/types.cpp
      engine/engine.cpp engine/fabric.cpp engine/instance.cpp engine/membership.cpp
      engine/operation_table.cpp engine/pipeline.cpp engine/process.cpp engine/runtime.cpp
      engine/tracer.cpp
      fusion/chunks.cpp fusion/fusion.cpp
      mpi/communicator.cpp mpi/lifetime.cpp mpi/mailbox.cpp mpi/mpi_backend.cpp
      negotiation/name_cache.cpp negotiation/negotiator.cpp negotiation/stall_report.cpp
      negotiation/tree.cpp negotiation/validation.cpp negotiation/watchdog.cpp
      reduce/reducer.cpp
      shm/doorbell.cpp shm/segment.cpp shm/shm_backend.cpp shm/tube.cpp)
  list(TRANSFORM sources PREPEND ${here}/)
  add_library(${target} OBJECT ${sources})
  target_include_directories(${target} PUBLIC ${PROJECT_SOURCE_DIR} ${here}/include)
  target_compile_definitions(${target} PRIVATE HALAY_VERSION="${PROJECT_VERSION}")
  target_compile_options(${target} PRIVATE -ffp-contract=off -fno-semantic-interposition)
  target_link_libraries(${target} PUBLIC ${timeline} halay_job MPI::MPI_CXX Threads::Threads rt)

  set(instruction_sets baseline)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    list(APPEND instruction_sets avx2 avx512)
  endif()
  set(avx2_flags -mavx2 -mf16c)
  set(avx512_flags -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  foreach(set IN LISTS instruction_sets)
    add_library(${target}_${set} STATIC ${here}/reduce/kernels.cpp)
    target_include_directories(${target}_${set} PRIVATE ${PROJECT_SOURCE_DIR} ${here}/include)
    target_compile_definitions(${target}_${set} PRIVATE HALAY_INSTRUCTION_SET=${set})
    target_compile_options(${target}_${set} PRIVATE -ffp-contract=off ${${set}_flags})
    target_link_libraries(${target} PUBLIC ${target}_${set})
    set_property(TARGET ${target} APPEND PROPERTY HALAY_KERNELS ${target}_${set})
  endforeach()
endfunction()

halay_add_runtime_objects(halay_core halay_timeline)

add_library(halay_runtime SHARED)
add_library(halay::runtime ALIAS halay_runtime)
set_target_properties(halay_runtime PROPERTIES EXPORT_NAME runtime
                      VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
target_sources(halay_runtime PUBLIC FILE_SET HEADERS BASE_DIRS include FILES
               include/halay/error.h include/halay/runtime.h include/halay/settings.h
               include/halay/types.h)
target_compile_features(halay_runtime PUBLIC cxx_std_20)
target_link_libraries(halay_runtime PRIVATE halay_core)
target_link_options(halay_runtime PRIVATE LINKER:--no-undefined LINKER:-Bsymbolic-functions)

if(HALAY_WITH_NCCL)
  target_sources(halay_runtime PRIVATE
                 nccl/connection.cpp nccl/device.cpp nccl/kernels.cu nccl/nccl_backend.cpp)
  # The static CUDA runtime loads the driver only when it is first called.
  target_link_libraries(halay_runtime PRIVATE NCCL::nccl CUDA::cudart_static)
  # Some linkers do not follow this library's own search path when they link a program to it.
  cmake_path(GET NCCL_LIBRARY PARENT_PATH nccl_folder)
  target_link_options(halay_runtime INTERFACE $<HOST_LINK:LINKER:-rpath-link,${nccl_folder}>)
  set_target_properties(halay_runtime PROPERTIES CUDA_STANDARD 20 CUDA_RUNTIME_LIBRARY None
                        CUDA_ARCHITECTURES "${HALAY_CUDA_ARCHITECTURES}")
else()
  target_sources(halay_runtime PRIVATE nccl/no_nccl.cpp)
endif()

install(TARGETS halay_runtime EXPORT halay-runtime FILE_SET HEADERS)
