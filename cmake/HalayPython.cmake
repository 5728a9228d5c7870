# Finds Python and its torch, and turns HALAY_PYTHON (ON, OFF or AUTO) into HALAY_WITH_PYTHON.
set(HALAY_WITH_PYTHON OFF)
if(NOT HALAY_PYTHON OR NOT HALAY_TORCH)
  return()
endif()
find_package(Python 3.10 COMPONENTS Interpreter Development.Module)

set(answer "there is no Python 3.10 or later with its headers")
if(Python_FOUND)
  set(question [[
import os, sys, sysconfig, torch
site = os.path.relpath(sysconfig.get_path("platlib"), sysconfig.get_path("scripts"))
print("", torch.__version__, os.path.dirname(torch.__file__), sys.prefix, site, sep=";", end="")
]])
  # pip hides the user's packages from a build by these variables, and the torch to build for is one.
  foreach(unhide "" "--unset=PYTHONPATH;--unset=PYTHONNOUSERSITE")
    execute_process(COMMAND ${CMAKE_COMMAND} -E env ${unhide} ${Python_EXECUTABLE} -c "${question}"
                    WORKING_DIRECTORY ${PROJECT_BINARY_DIR} OUTPUT_VARIABLE facts
                    ERROR_VARIABLE answer RESULT_VARIABLE failed)
    if(NOT failed)
      set(HALAY_WITH_PYTHON ON)
      break()
    endif()
  endforeach()
endif()
if(NOT HALAY_WITH_PYTHON)
  if(NOT HALAY_PYTHON STREQUAL "AUTO")
    message(FATAL_ERROR "halay.torch is built for the torch that you have, so install that first. "
            "Tools other than pip also need --no-build-isolation. ${Python_EXECUTABLE} says: ${answer}")
  endif()
  return()
endif()
list(POP_BACK facts HALAY_PYTHON_SITE python_prefix HALAY_PYTHON_TORCH HALAY_PYTHON_TORCH_VERSION)
string(REGEX MATCH "^[0-9.]*[0-9]" python_torch_number ${HALAY_PYTHON_TORCH_VERSION})
if(NOT SKBUILD)
  return()
endif()

# The environment's own libraries come first, such as conda's, or the MPI and NCCL from PyPI.
list(PREPEND CMAKE_PREFIX_PATH ${python_prefix} ${HALAY_PYTHON_TORCH}/../nvidia/nccl)
if(python_torch_number VERSION_LESS 2.10)
  message(FATAL_ERROR "Halay needs torch 2.10 or later, and found ${HALAY_PYTHON_TORCH_VERSION}.")
endif()

# Not by LibTorch's own package, which for pip's usual build insists on a CUDA toolkit.
macro(halay_import_pythons_torch)
  set(Torch_VERSION ${python_torch_number})
  find_path(HALAY_TORCH_HEADERS ATen/ATen.h REQUIRED NO_DEFAULT_PATH
            PATHS ${HALAY_PYTHON_TORCH}/include ${python_prefix}/include)
  set(folder ${HALAY_PYTHON_TORCH}/lib)
  add_library(torch INTERFACE IMPORTED)
  target_include_directories(torch INTERFACE ${HALAY_TORCH_HEADERS}
                             ${HALAY_TORCH_HEADERS}/torch/csrc/api/include)
  target_link_libraries(torch INTERFACE ${folder}/libtorch_cpu.so ${folder}/libc10.so)
  if(HALAY_WITH_CUDA AND EXISTS ${folder}/libc10_cuda.so AND Torch_VERSION VERSION_LESS 2.11)
    add_library(c10_cuda INTERFACE IMPORTED)
    target_link_libraries(torch INTERFACE ${folder}/libc10_cuda.so CUDA::toolkit)
  endif()
endmacro()
