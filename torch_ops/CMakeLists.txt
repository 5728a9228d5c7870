add_library(halay_torch SHARED
            adjoint.cpp autograd.cpp call.cpp collectives.cpp device.cpp dispatch.cpp
            fused_batch_norm.cpp launch.cpp
            library.cpp objects.cpp optimizer_state.cpp parameters.cpp pin.cpp replica_check.cpp
            sampler.cpp sparse.cpp stage_probe.cpp stream.cpp sync_batch_norm.cpp
            optimizer/adasum_exchange.cpp optimizer/agreement.cpp optimizer/allreduce_exchange.cpp
            optimizer/averager.cpp optimizer/backward_hooks.cpp optimizer/bucket.cpp
            optimizer/bypass_probe.cpp optimizer/catch_up.cpp optimizer/codec_exchange.cpp
            optimizer/context.cpp optimizer/distributed_optimizer.cpp optimizer/drift.cpp
            optimizer/facts.cpp optimizer/gradient_values.cpp optimizer/gradient_watcher.cpp
            optimizer/late_reduction.cpp optimizer/layout.cpp optimizer/overlap.cpp
            optimizer/parameter_list.cpp optimizer/replica_monitor.cpp optimizer/weight_sample.cpp
            optimizer/write_mark.cpp optimizer/write_trap.cpp)
add_library(halay::torch ALIAS halay_torch)
set_target_properties(halay_torch PROPERTIES EXPORT_NAME torch
                      VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
target_sources(halay_torch PUBLIC FILE_SET HEADERS BASE_DIRS include FILES
               include/halay/torch.h include/halay/torch/collectives.h
               include/halay/torch/distributed.h include/halay/torch/objects.h
               include/halay/torch/optimizer.h
               include/halay/torch/replicas.h include/halay/torch/sampler.h
               include/halay/torch/sync_batch_norm.h)
target_include_directories(halay_torch PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(halay_torch PUBLIC halay_runtime torch)
target_compile_options(halay_torch PRIVATE -fno-semantic-interposition -pthread)
if(TARGET c10_cuda)
  set_source_files_properties(stream.cpp PROPERTIES COMPILE_DEFINITIONS HALAY_TORCH_HAS_CUDA)
endif()

# Parsing LibTorch takes most of a file's time, so all files that use it share one parse.
target_precompile_headers(halay_torch PRIVATE <torch/torch.h>)

# A program of this project that uses LibTorch.
function(halay_add_torch_program name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE halay::torch)
  target_precompile_headers(${name} REUSE_FROM halay_torch)
  # The flags that the precompiled header was made with.
  set_target_properties(${name} PROPERTIES POSITION_INDEPENDENT_CODE OFF)
  target_compile_options(${name} PRIVATE -fPIC -fno-semantic-interposition -pthread)
endfunction()
set_target_properties(halay_torch PROPERTIES DEFINE_SYMBOL "")

add_dependencies(halay_programs halay_torch)
install(TARGETS halay_torch EXPORT halay-torch FILE_SET HEADERS)
