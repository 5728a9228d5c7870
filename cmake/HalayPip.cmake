# What differs when pip builds. python/halay_build sets the HALAY_PYPI_ variables, for the libraries
# that it has from PyPI. Those lie in a temporary folder, which no installed file may name.
option(HALAY_PORTABLE "Build for other machines: use and name no library of this one" OFF)

set(CMAKE_INSTALL_RPATH_USE_LINK_PATH OFF)
set(CMAKE_INSTALL_RPATH $ORIGIN $ORIGIN/../lib $ORIGIN/../../torch/lib $ORIGIN/../../nvidia/nccl/lib)
list(PREPEND CMAKE_PREFIX_PATH ${HALAY_PYTHON_TORCH}/../nvidia/nccl)
if(HALAY_PORTABLE)
  # torch's checks keep the name of their file.
  foreach(map ${HALAY_PYTHON_PREFIX}=python ${HALAY_PYTHON_TORCH}=torch ${PROJECT_SOURCE_DIR}=halay)
    add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-fmacro-prefix-map=${map}>")
  endforeach()
else()
  list(PREPEND CMAKE_PREFIX_PATH ${HALAY_PYTHON_PREFIX})  # Such as conda's libraries.
  list(APPEND CMAKE_INSTALL_RPATH ${HALAY_PYTHON_TORCH}/lib)  # For `pip install --user`.
endif()

if(HALAY_PYPI_JSON)
  add_library(nlohmann_json::nlohmann_json INTERFACE IMPORTED)
  target_include_directories(nlohmann_json::nlohmann_json INTERFACE ${HALAY_PYPI_JSON})
endif()

if(HALAY_PYPI_YAML)
  find_file(HALAY_YAML_LIBRARY libyaml-cpp.so.0.8 REQUIRED NO_DEFAULT_PATH
            PATHS ${HALAY_PYPI_YAML} PATH_SUFFIXES lib lib64)
  add_library(yaml-cpp::yaml-cpp INTERFACE IMPORTED)
  target_include_directories(yaml-cpp::yaml-cpp INTERFACE ${HALAY_PYPI_YAML}/include)
  target_link_libraries(yaml-cpp::yaml-cpp INTERFACE ${HALAY_YAML_LIBRARY})
  install(FILES ${HALAY_YAML_LIBRARY} TYPE LIB)
endif()

# Only the headers: a job loads the MPI that has started it.
if(HALAY_PYPI_MPI)
  add_library(MPI::MPI_CXX INTERFACE IMPORTED)
  target_include_directories(MPI::MPI_CXX INTERFACE ${HALAY_PYPI_MPI})
  target_compile_definitions(MPI::MPI_CXX INTERFACE OMPI_SKIP_MPICXX)
  set(MPIEXEC_EXECUTABLE "")
endif()

# The package has a copy for hosts without a UCX of their own, less the modules for CUDA.
if(HALAY_PYPI_UCX AND HALAY_UCX)
  foreach(name ucm ucp ucs uct)
    install(FILES ${HALAY_PYPI_UCX}/lib/lib${name}.so.0 DESTINATION ${CMAKE_INSTALL_LIBDIR}/ucx)
    # They come with a folder of their makers' machine.
    set(copy \${CMAKE_INSTALL_PREFIX}/${CMAKE_INSTALL_LIBDIR}/ucx/lib${name}.so.0)
    install(CODE "file(RPATH_SET FILE \"${copy}\" NEW_RPATH \$ORIGIN)")
  endforeach()
endif()

foreach(part JSON:nlohmann-json YAML:yaml-cpp UCX:ucx)
  string(REPLACE ":" ";" part ${part})
  list(POP_FRONT part key name)
  if(HALAY_PYPI_${key}_LICENSE)
    install(FILES ${HALAY_PYPI_${key}_LICENSE} DESTINATION share/licenses/${name})
  endif()
endforeach()

if(HALAY_PYPI_CUDA)
  set(CMAKE_CUDA_COMPILER ${HALAY_PYPI_CUDA}/bin/nvcc CACHE FILEPATH "")
  set(CUDAToolkit_NVCC_EXECUTABLE ${HALAY_PYPI_CUDA}/bin/nvcc CACHE FILEPATH "")
  # The packages have only the versioned name, in lib where nvcc expects lib64.
  file(GLOB cudart ${HALAY_PYPI_CUDA}/lib/libcudart.so.*)
  set(CUDA_CUDART ${cudart} CACHE FILEPATH "")
  set(ENV{LIBRARY_PATH} ${HALAY_PYPI_CUDA}/lib)
  list(PREPEND CMAKE_LIBRARY_PATH ${HALAY_PYPI_CUDA}/lib)
endif()

# After CUDA has been looked for.
macro(halay_import_pythons_torch)
  include(HalayImportTorch)
  set(Torch_VERSION ${python_torch_number})
  halay_find_torch_headers(torch_headers ${HALAY_PYTHON_TORCH})
  if(NOT torch_headers)
    message(FATAL_ERROR "The torch in ${HALAY_PYTHON_TORCH} has no C++ headers.")
  endif()
  halay_import_torch(${HALAY_PYTHON_TORCH} ${torch_headers})
  add_library(torch ALIAS halay::libtorch)
  set(c10_cuda ${HALAY_PYTHON_TORCH}/lib/libc10_cuda.so)
  if(HALAY_WITH_CUDA AND EXISTS ${c10_cuda} AND Torch_VERSION VERSION_LESS 2.11)
    add_library(c10_cuda INTERFACE IMPORTED)
    target_link_libraries(halay::libtorch INTERFACE ${c10_cuda} CUDA::toolkit)
  endif()
endmacro()
