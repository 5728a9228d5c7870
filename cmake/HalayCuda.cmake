# Turns HALAY_CUDA and HALAY_NCCL (each ON, OFF or AUTO) into HALAY_WITH_CUDA and HALAY_WITH_NCCL.
# Only the NCCL back end has kernels, so only it needs the CUDA language.

# The first of each of the toolkit's generations from sm_70, whose code the rest of that generation
# runs too; and the newest, also as PTX for later GPUs.
function(halay_default_architectures result)
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE codes
                  COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCHALL "[0-9]+" numbers "${codes}")
  list(SORT numbers COMPARE NATURAL)
  list(POP_BACK numbers newest)
  set(last_generation 6)
  foreach(number IN LISTS numbers)
    math(EXPR generation "${number} / 10")
    if(generation GREATER last_generation)
      list(APPEND chosen ${number}-real)
      set(last_generation ${generation})
    endif()
  endforeach()
  set(${result} ${chosen} ${newest} PARENT_SCOPE)
endfunction()

# nvcc refuses a host compiler that is newer than itself, which CMake would bury in pages of logs.
function(halay_check_host_compiler)
  if(NOT CMAKE_CUDA_COMPILER OR NOT CMAKE_CUDA_HOST_COMPILER OR CMAKE_CUDA_FLAGS OR DEFINED ENV{CUDAFLAGS})
    return()
  endif()
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} -ccbin ${CMAKE_CUDA_HOST_COMPILER} -E -x cu /dev/null
                  OUTPUT_QUIET ERROR_VARIABLE errors)
  if(errors MATCHES "unsupported [A-Za-z]+ version[^!]*![^!]*!?")
    message(FATAL_ERROR "${CMAKE_CUDA_COMPILER} refuses ${CMAKE_CUDA_HOST_COMPILER}: ${CMAKE_MATCH_0}\n"
            "Choose an older compiler with CXX, or only for the kernels with CUDAHOSTCXX. For CPUs "
            "alone, give CMake -DHALAY_CUDA=OFF, or pip --config-settings=cmake.define.HALAY_CUDA=OFF.")
  endif()
endfunction()

set(HALAY_WITH_CUDA OFF)
set(HALAY_WITH_NCCL OFF)
if(HALAY_CUDA)
  find_package(CUDAToolkit 12)
  set(HALAY_WITH_CUDA ${CUDAToolkit_FOUND})
endif()
if(HALAY_WITH_CUDA AND HALAY_NCCL)
  find_package(NCCL 2.27)
  set(HALAY_WITH_NCCL ${NCCL_FOUND})
endif()
foreach(part CUDA NCCL)
  if(HALAY_${part} AND NOT HALAY_${part} STREQUAL "AUTO" AND NOT HALAY_WITH_${part})
    message(FATAL_ERROR "HALAY_${part} is on, but ${part} was not found. Halay needs CUDA 12 and "
                        "NCCL 2.27, or later ones: set CUDAToolkit_ROOT and NCCL_ROOT.")
  endif()
endforeach()

set(HALAY_KERNELS_FOR "")
if(HALAY_WITH_NCCL)
  if(CMAKE_VERSION VERSION_LESS 3.25.2)
    message(FATAL_ERROR "The NCCL back end needs CMake 3.25.2, for C++20 in CUDA, and this is "
                        "${CMAKE_VERSION}. `pip install cmake` brings a newer one.")
  endif()
  if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
    set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE} CACHE FILEPATH "CUDA compiler")
  endif()
  if(NOT CMAKE_CUDA_HOST_COMPILER AND NOT DEFINED ENV{CUDAHOSTCXX})
    set(CMAKE_CUDA_HOST_COMPILER ${CMAKE_CXX_COMPILER})
  endif()
  # Kept under a name of our own, since a CUDA build of LibTorch overwrites CMake's variable.
  if(CMAKE_CUDA_ARCHITECTURES)
    set(HALAY_CUDA_ARCHITECTURES ${CMAKE_CUDA_ARCHITECTURES} CACHE STRING "")
  endif()
  halay_check_host_compiler()
  enable_language(CUDA)
  halay_default_architectures(architectures)
  set(HALAY_CUDA_ARCHITECTURES "${architectures}" CACHE STRING "The GPUs that kernels are built for")

  # In words, for halayrun --check-build.
  set(words ${HALAY_CUDA_ARCHITECTURES})
  list(TRANSFORM words REPLACE "^([0-9]+[a-z]?)$" "sm_\\1 and its PTX")
  list(TRANSFORM words REPLACE "^(.*)-real$" "sm_\\1")
  list(TRANSFORM words REPLACE "^(.*)-virtual$" "the PTX of sm_\\1")
  list(JOIN words ", " HALAY_KERNELS_FOR)
endif()
message(STATUS "Halay's GPU support: CUDA ${HALAY_WITH_CUDA}, NCCL ${HALAY_WITH_NCCL}")
