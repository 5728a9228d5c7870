# Finds Python and its torch, and turns HALAY_PYTHON (ON, OFF or AUTO) into HALAY_WITH_PYTHON.
set(HALAY_WITH_PYTHON OFF)
if(NOT HALAY_PYTHON OR NOT HALAY_TORCH)
  return()
endif()
find_package(Python 3.10 COMPONENTS Interpreter Development.Module)

set(failed ON)
set(answer "there is no Python 3.10 or later with its headers")
if(Python_FOUND AND SKBUILD)
  set(failed OFF)  # python/halay_build has found torch.
elseif(Python_FOUND)
  set(question [[
import os, torch
print("", torch.__version__, os.path.dirname(torch.__file__), sep=";", end="")
]])
  execute_process(COMMAND ${Python_EXECUTABLE} -c "${question}" WORKING_DIRECTORY ${PROJECT_BINARY_DIR}
                  OUTPUT_VARIABLE facts ERROR_VARIABLE answer RESULT_VARIABLE failed)
  list(POP_BACK facts HALAY_PYTHON_TORCH HALAY_PYTHON_TORCH_VERSION)
endif()
if(NOT failed)
  set(HALAY_WITH_PYTHON ON)
  string(REGEX MATCH "^[0-9.]*[0-9]" python_torch_number ${HALAY_PYTHON_TORCH_VERSION})
elseif(NOT HALAY_PYTHON STREQUAL "AUTO")
  message(FATAL_ERROR "halay.torch is built for the torch that you have, so install that first. "
          "${Python_EXECUTABLE} says: ${answer}")
endif()
