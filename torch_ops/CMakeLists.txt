add_library(halay_torch SHARED
            ops/core/autograd_node.cpp ops/core/call.cpp ops/core/error_translator.cpp
            ops/core/launch.cpp ops/core/objects.cpp ops/memory/pin.cpp ops/core/sparse.cpp
            ops/memory/block_cache.cpp ops/memory/fresh_memory.cpp ops/memory/spare_memory.cpp
            ops/core/plain_run.cpp ops/core/stream.cpp
            ops/core/compute_threads.cpp
            ops/custom/adjoint.cpp ops/custom/autograd.cpp ops/custom/dispatch.cpp
            ops/custom/library.cpp
            ops/api/collectives.cpp ops/api/device.cpp ops/api/objects.cpp
            ops/api/shared_tensors.cpp
            optimizer/core/agreement.cpp optimizer/core/context.cpp optimizer/core/exposed.cpp
            optimizer/watch/backward_hooks.cpp optimizer/watch/clearing_habit.cpp
            optimizer/watch/gradient_status.cpp
            optimizer/watch/gradient_watcher.cpp optimizer/watch/parameter_list.cpp
            optimizer/watch/step_tracker.cpp
            optimizer/watch/used_gradient.cpp
            optimizer/watch/write_mark.cpp optimizer/watch/write_trap.cpp
            optimizer/exchange/adasum_exchange.cpp optimizer/exchange/allreduce_exchange.cpp
            optimizer/exchange/bucket.cpp optimizer/exchange/codec_exchange.cpp
            optimizer/exchange/gradient_values.cpp optimizer/exchange/late_reduction.cpp
            optimizer/exchange/layout.cpp optimizer/exchange/overlap_policy.cpp
            optimizer/exchange/division.cpp optimizer/exchange/share_op.cpp
            optimizer/shard/divider.cpp optimizer/shard/libtorch_state.cpp
            optimizer/shard/share_table.cpp optimizer/shard/sharded_exchange.cpp
            optimizer/shard/state_share.cpp
            optimizer/replicas/broadcast_optimizer_state.cpp
            optimizer/replicas/broadcast_parameters.cpp optimizer/replicas/check_replicas.cpp
            optimizer/replicas/checkpoint.cpp
            optimizer/replicas/drift.cpp optimizer/replicas/drift_probe.cpp
            optimizer/replicas/join_sync.cpp optimizer/replicas/replica_monitor.cpp
            optimizer/replicas/weight_sample.cpp
            optimizer/low_rank/cpu_products.cpp optimizer/low_rank/factors.cpp
            optimizer/low_rank/gpu_products.cpp optimizer/low_rank/libtorch_checkpoint.cpp
            optimizer/low_rank/low_rank_exchange.cpp optimizer/low_rank/low_rank_state.cpp
            optimizer/low_rank/matrix.cpp optimizer/low_rank/second_round.cpp
            optimizer/step/averager.cpp optimizer/step/description.cpp
            optimizer/step/libtorch_optimizer.cpp
            optimizer/api/distributed_optimizer.cpp optimizer/api/lasting_averager.cpp
            optimizer/api/carried_gradients.cpp optimizer/api/replicas.cpp
            optimizer/api/adasum_mark.cpp optimizer/api/held_commit.cpp
            nn/fused_batch_norm.cpp nn/sync_batch_norm.cpp nn/sync_batch_norm_module.cpp
            data/sampler.cpp
            tracing/scope_probe.cpp tracing/script_inspector.cpp tracing/stage_probe.cpp
            c10d/call_site.cpp c10d/callback_pool.cpp c10d/collectives.cpp c10d/communicator.cpp c10d/op.cpp
            c10d/operands.cpp c10d/ops_in_flight.cpp c10d/process_group.cpp c10d/reconfiguration.cpp
            c10d/store.cpp c10d/work.cpp
            elastic/call_order.cpp elastic/commit_gate.cpp
            elastic/generator_handler.cpp elastic/record.cpp elastic/run.cpp elastic/sampler.cpp
            elastic/snapshot.cpp elastic/state.cpp elastic/trained_states.cpp elastic/transfer.cpp
            elastic/walks/walk_module.cpp elastic/walks/walk_optimizer.cpp
            elastic/walks/walk_scheduler.cpp)
add_library(halay::torch ALIAS halay_torch)
set_target_properties(halay_torch PROPERTIES EXPORT_NAME torch
                      VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
target_sources(halay_torch PUBLIC FILE_SET HEADERS BASE_DIRS include FILES
               include/halay/torch.h include/halay/torch/collectives.h
               include/halay/torch/distributed.h include/halay/torch/elastic.h
               include/halay/torch/objects.h
               include/halay/torch/optimizer.h include/halay/torch/process_group.h
               include/halay/torch/replicas.h include/halay/torch/sampler.h
               include/halay/torch/shared_memory.h include/halay/torch/sync_batch_norm.h)
target_include_directories(halay_torch PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(halay_torch PUBLIC halay_runtime torch PRIVATE ${CMAKE_DL_LIBS})
target_compile_options(halay_torch PRIVATE -fno-semantic-interposition -pthread)
set_source_files_properties(optimizer/low_rank/cpu_products.cpp
                            PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
if(TARGET c10_cuda)
  set_source_files_properties(ops/core/stream.cpp
                              PROPERTIES COMPILE_DEFINITIONS HALAY_TORCH_HAS_CUDA)
endif()

# Parsing LibTorch takes most of a file's time, so all files that use it share one parse.
target_precompile_headers(halay_torch PRIVATE <torch/torch.h>)

# For a target of this project that uses LibTorch.
function(halay_use_torch name)
  target_link_libraries(${name} PRIVATE halay::torch)
  target_precompile_headers(${name} REUSE_FROM halay_torch)
  # The flags that the precompiled header was made with.
  set_target_properties(${name} PROPERTIES POSITION_INDEPENDENT_CODE OFF)
  target_compile_options(${name} PRIVATE -fPIC -fno-semantic-interposition -pthread)
endfunction()
function(halay_add_torch_program name)
  add_executable(${name} ${ARGN})
  halay_use_torch(${name})
endfunction()
set_target_properties(halay_torch PROPERTIES DEFINE_SYMBOL "")

add_dependencies(halay_programs halay_torch)
install(TARGETS halay_torch EXPORT halay-torch FILE_SET HEADERS)
