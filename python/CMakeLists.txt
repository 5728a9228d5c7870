# The package is put together in python/ of the build folder, from links and built files.
set(package ${CMAKE_CURRENT_BINARY_DIR}/halay)
file(GLOB_RECURSE modules CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/halay
     halay/*.py halay/*.pyi halay/py.typed)
foreach(module IN LISTS modules)
  cmake_path(GET module PARENT_PATH folder)
  file(MAKE_DIRECTORY ${package}/${folder})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/halay/${module} ${package}/${module} SYMBOLIC)
endforeach()
# Python finds the programs where an installed package has them.
file(CREATE_LINK ${PROJECT_BINARY_DIR}/bin ${package}/bin SYMBOLIC)
set(has_cuda False)
if(HALAY_WITH_CUDA)
  set(has_cuda True)
endif()
configure_file(halay/_build.py.in ${package}/_build.py @ONLY)

Python_add_library(halay_python MODULE WITH_SOABI
                   binding/call_sites.cpp binding/errors.cpp binding/handles.cpp binding/module.cpp
                   binding/ops.cpp binding/optimizer.cpp binding/process_group.cpp
                   binding/blocking.cpp binding/script_inspector.cpp binding/rounds.cpp
                   binding/loader_signals.cpp binding/shuffle.cpp binding/snapshot.cpp
                   binding/optimizer_state.cpp binding/signal_deferral.cpp)
set_target_properties(halay_python PROPERTIES OUTPUT_NAME _C DEFINE_SYMBOL ""
                      LIBRARY_OUTPUT_DIRECTORY ${package}/torch)
target_include_directories(halay_python PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(halay_python PRIVATE halay::torch ${HALAY_PYTHON_TORCH}/lib/libtorch_python.so)
target_precompile_headers(halay_python REUSE_FROM halay_torch)
target_compile_options(halay_python PRIVATE -fno-semantic-interposition -pthread)
add_dependencies(halay_programs halay_python)

# The Python package is an install prefix that also has these and the modules.
set(only_for_pip EXCLUDE_FROM_ALL COMPONENT python)
if(SKBUILD)
  set(only_for_pip "")
  # A wheel cannot hold links.
  set_property(TARGET halay_runtime halay_torch PROPERTY VERSION)
  set_property(TARGET halay_runtime halay_torch PROPERTY SOVERSION)
endif()
install(TARGETS halay_python DESTINATION torch ${only_for_pip})
install(FILES ${package}/_build.py DESTINATION . ${only_for_pip})
