# The Python package's halay-libtorch.cmake, which finds LibTorch for a project that uses Halay, and
# sets halay_libtorch_version and halay_libtorch_folder.
include(${CMAKE_CURRENT_LIST_DIR}/HalayImportTorch.cmake)

# The project's own comes first, then the torch beside this package, then the one of the build.
set(halay_libtorch_version "")
foreach(halay_candidate "${Torch_DIR}/../../.." "${CMAKE_CURRENT_LIST_DIR}/../../../../torch"
        "${halay_torch_hint}")
  get_filename_component(halay_libtorch_folder "${halay_candidate}" ABSOLUTE)
  if(EXISTS "${halay_libtorch_folder}/lib/libtorch_cpu.so")
    halay_find_torch_headers(halay_headers "${halay_libtorch_folder}")
    file(STRINGS "${halay_headers}/torch/headeronly/version.h" halay_lines
         REGEX "define TORCH_VERSION_(MAJOR|MINOR|PATCH) ")
    string(REGEX MATCHALL "[0-9]+" halay_libtorch_version "${halay_lines}")
    string(REPLACE ";" "." halay_libtorch_version "${halay_libtorch_version}")
    break()
  endif()
endforeach()

if(halay_libtorch_version AND NOT TARGET halay::libtorch)
  halay_import_torch("${halay_libtorch_folder}" "${halay_headers}")
  # Nothing calls this library, but it brings the part for GPUs.
  target_link_libraries(halay::libtorch INTERFACE
      "-Wl,--push-state,--no-as-needed,\"${halay_libtorch_folder}/lib/libtorch.so\",--pop-state")
endif()
