# Jobs on hosts that are network namespaces, with the build's Open MPI and with Debian's 4.1.
add_executable(host_tests loading_test.cpp slurm_test.cpp ucx_test.cpp ssh_test.cpp testbed.cpp)
target_link_libraries(host_tests PRIVATE halay_launcher test_elastic)
if(HALAY_TORCH)
  target_compile_definitions(host_tests PRIVATE HALAY_TORCH_TESTS="$<TARGET_FILE:torch_tests>")
endif()
# As one process each, since they mostly wait.
gtest_discover_tests(host_tests DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES TEST_FILTER -*/NoMpi
                     PROPERTIES LABELS hosts TIMEOUT 300)
# Without MPI: a few by default, and the others with `ctest -C external`.
set(quick *.LogsInOnce*/NoMpi *.BringsArguments*/NoMpi
    *.NamesAHostThatIsKilledInMidStepRankFirst/NoMpi *.EndsEveryRankOnASignal/NoMpi
    *.EndsWithoutWaiting*/NoMpi *.ChecksTheAddress*/NoMpi *.NamesARemoteShell*/NoMpi
    */ElasticSlurm.*)
list(JOIN quick : quick)
add_test(NAME hosts.without_mpi COMMAND host_tests --gtest_filter=${quick})
add_test(NAME hosts.external.without_mpi CONFIGURATIONS external
         COMMAND host_tests --gtest_filter=*/NoMpi-${quick})
set_tests_properties(hosts.without_mpi PROPERTIES LABELS hosts TIMEOUT 300)
set_tests_properties(hosts.external.without_mpi PROPERTIES LABELS external TIMEOUT 900)

# Elastic jobs never use MPI.
add_executable(elastic_host_tests elastic_test.cpp testbed.cpp)
target_link_libraries(elastic_host_tests PRIVATE halay_launcher test_elastic nlohmann_json::nlohmann_json)
target_compile_definitions(elastic_host_tests PRIVATE HALAY_OLD_MPIRUN="" HALAY_OLD_SCENARIO="")
gtest_discover_tests(elastic_host_tests DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES
                     PROPERTIES LABELS hosts TIMEOUT 120)

set(debian /usr/lib/${CMAKE_SYSTEM_PROCESSOR}-linux-gnu)
target_compile_definitions(host_tests PRIVATE HALAY_DEBIAN_FOLDER="${debian}")
if(NOT EXISTS ${debian}/libmpi.so.40 OR NOT EXISTS /usr/bin/orterun)
  target_compile_definitions(host_tests PRIVATE HALAY_OLD_MPIRUN="" HALAY_OLD_SCENARIO="")
  return()
endif()
# The scenarios call MPI themselves too, so their objects are linked again. The library gets a folder
# of its own, since Debian's also has an older C++ library than the toolchain's.
set(old_mpi ${CMAKE_CURRENT_BINARY_DIR}/old_mpi)
file(MAKE_DIRECTORY ${old_mpi})
file(CREATE_LINK ${debian}/libmpi.so.40 ${old_mpi}/libmpi.so.40 SYMBOLIC)
add_executable(old_scenario $<TARGET_OBJECTS:scenario>)
target_link_libraries(old_scenario PRIVATE halay::runtime ${old_mpi}/libmpi.so.40)
target_link_options(old_scenario PRIVATE LINKER:-rpath,${old_mpi} LINKER:--allow-shlib-undefined)
target_compile_definitions(host_tests PRIVATE HALAY_OLD_MPIRUN="/usr/bin/mpirun.openmpi"
                           HALAY_OLD_SCENARIO="$<TARGET_FILE:old_scenario>")
