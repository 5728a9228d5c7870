# Installed as halay-libtorch.cmake, which finds LibTorch for a project that uses Halay, and sets
# halay_libtorch_version, _folder and _advice.

# The project's own LibTorch comes first, and the one that Halay was built with last.
set(halay_saved_prefix_path "${CMAKE_PREFIX_PATH}")
if(NOT Torch_FOUND)
  list(APPEND CMAKE_PREFIX_PATH "${halay_torch_hint}")
  find_package(Torch QUIET)
endif()
set(CMAKE_PREFIX_PATH "${halay_saved_prefix_path}")
set(halay_libtorch_version "${Torch_VERSION}")
set(halay_libtorch_folder "${Torch_DIR}")
set(halay_libtorch_advice "Set Torch_DIR")
