set(pytest ${Python_EXECUTABLE} -m pytest -q --color=no --tb=short -p no:cacheprovider)
# What torch.compile makes lasts as long as ./dev's other caches.
set(caches ${CMAKE_CURRENT_BINARY_DIR})
if(DEFINED ENV{HALAY_DEV_STATE})
  set(caches $ENV{HALAY_DEV_STATE})
endif()
# torch's TCP store looks up the name of each address, which takes 5 s if a packet is lost.
set(environment "RES_OPTIONS=timeout:1 attempts:1" PYTHONDONTWRITEBYTECODE=1
    PYTHONPATH=${PROJECT_BINARY_DIR}/python:${CMAKE_CURRENT_SOURCE_DIR}/site
    TORCHINDUCTOR_CACHE_DIR=${caches}/inductor HALAY_STALL_SHUTDOWN_TIME_SECONDS=200
    HALAY_FAULTY_SYSTEM=$<TARGET_FILE:faulty_system>)
# As pip does. Otherwise each of some hundred processes would compile the package again.
execute_process(COMMAND ${Python_EXECUTABLE} -m compileall -q ${PROJECT_BINARY_DIR}/python/halay)

function(halay_add_python_test name)
  set(label python)
  if(name MATCHES "^external")
    set(label external)
    set(only_on_request CONFIGURATIONS external)
  endif()
  add_test(NAME python.${name} COMMAND ${ARGN} ${only_on_request}
           WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
  set_tests_properties(python.${name} PROPERTIES TIMEOUT 900 LABELS ${label} ${busy_and_long}
                       SKIP_REGULAR_EXPRESSION "\n[0-9]+ skipped in " ENVIRONMENT "${environment}"
                       ENVIRONMENT_MODIFICATION PATH=path_list_prepend:${PROJECT_BINARY_DIR}/bin)
endfunction()

halay_add_python_test(alone env ${threads_that_sleep} ${pytest} ranks/test_ops.py ranks/test_optimizer.py)
halay_add_python_test(ranks.3 halayrun -np 3 ${pytest} --capture=sys ranks -k "not opcheck")
# On two pretended hosts, where every bucket leaves during backward.
halay_add_python_test(hosts.3 halayrun -np 3 sh -c "HALAY_HOST_ID=$((OMPI_COMM_WORLD_RANK / 2)) exec \"$@\""
                      sh ${pytest} --capture=sys ranks -k "not test_compile and not test_ops")
# What ranks.3 leaves out: Inductor and opcheck.
halay_add_python_test(compile.2 halayrun -np 2 ${pytest} --capture=sys ranks/test_compile.py
                      -k "inductor or opcheck")
halay_add_python_test(saving ${pytest} jobs/test_saving.py jobs/test_sharded.py)
halay_add_python_test(jobs ${pytest} jobs/test_jobs.py jobs/test_report.py jobs/test_torchrun.py)
halay_add_python_test(run ${pytest} jobs/test_run.py jobs/test_as_horovod.py)
halay_add_python_test(elastic ${pytest} jobs/test_elastic.py)
halay_add_python_test(benchmarks ${pytest} jobs/test_benchmarks.py)
halay_add_python_test(horovod_results ${Python_EXECUTABLE} jobs/horovod_results.py)
set_tests_properties(python.horovod_results PROPERTIES RUN_SERIAL ON SKIP_RETURN_CODE 77
                     FIXTURES_SETUP horovod)
halay_add_python_test(beside_horovod ${pytest} jobs/test_beside_horovod.py)
set_tests_properties(python.beside_horovod PROPERTIES FIXTURES_REQUIRED horovod)

set(by_default ${pytest} -m "not external")
halay_add_python_test(distributed.interface ${by_default} distributed/test_collectives.py
                      distributed/test_groups.py distributed/test_shared_tensors.py)
halay_add_python_test(distributed.clients ${by_default} distributed/test_clients.py
                      distributed/test_endings.py distributed/test_reconfigure.py)
halay_add_python_test(distributed.launchers ${by_default} distributed/test_launchers.py
                      distributed/test_unedited.py)
halay_add_python_test(distributed.report ${by_default} distributed/test_findings.py
                      distributed/test_traces.py)

# Only `ctest -C external` runs these. Three of them install packages, and one downloads a model.
list(SUBLIST pytest 1 -1 pytest_arguments)
set(with_packages ${Python_EXECUTABLE} distributed/external/environment.py ${pytest_arguments})
halay_add_python_test(external.pytorch_suite ${with_packages}
                      distributed/external/test_pytorch_suite.py)
halay_add_python_test(external.frameworks ${with_packages}
                      distributed/external/test_frameworks.py)
halay_add_python_test(external.horovod_users ${with_packages}
                      distributed/external/test_horovod_users.py)
halay_add_python_test(external.variants ${pytest} -m external distributed
                      --ignore=distributed/external)
