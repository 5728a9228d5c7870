# Finds NCCL as the target NCCL::nccl: in NCCL_ROOT or NCCL_HOME, beside a torch from pip, which
# does not link with an older one, or beside the CUDA toolkit.
set(hints ENV NCCL_HOME)
foreach(torch IN LISTS CMAKE_PREFIX_PATH Torch_DIR)
  string(REGEX REPLACE "/torch(/share/cmake(/Torch)?)?/?$" "/nvidia/nccl" beside "${torch}")
  if(NOT beside STREQUAL torch)
    list(APPEND hints ${beside})
  endif()
endforeach()
list(APPEND hints ${CUDAToolkit_TARGET_DIR} ${CUDAToolkit_LIBRARY_ROOT})
find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${hints} PATH_SUFFIXES include)
# The wheels on PyPI have only the versioned name.
find_library(NCCL_LIBRARY NAMES nccl libnccl.so.2 NAMES_PER_DIR HINTS ${hints}
             PATH_SUFFIXES lib lib64)

if(NCCL_INCLUDE_DIR)
  file(STRINGS ${NCCL_INCLUDE_DIR}/nccl.h lines REGEX "^#define NCCL_(MAJOR|MINOR|PATCH) ")
  string(REGEX MATCHALL "[0-9]+" numbers "${lines}")
  list(JOIN numbers . NCCL_VERSION)
endif()

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(NCCL REQUIRED_VARS NCCL_LIBRARY NCCL_INCLUDE_DIR
                                  VERSION_VAR NCCL_VERSION)
if(NCCL_FOUND AND NOT TARGET NCCL::nccl)
  add_library(NCCL::nccl SHARED IMPORTED)
  set_target_properties(NCCL::nccl PROPERTIES IMPORTED_LOCATION ${NCCL_LIBRARY}
                        INTERFACE_INCLUDE_DIRECTORIES ${NCCL_INCLUDE_DIR})
endif()
