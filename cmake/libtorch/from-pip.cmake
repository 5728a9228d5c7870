# The Python package's halay-libtorch.cmake, which finds LibTorch for a project that uses Halay, and
# sets halay_libtorch_version, _folder and _advice.
include(${CMAKE_CURRENT_LIST_DIR}/HalayImportTorch.cmake)

# The project's own comes first, then the torch beside this package, then the one of the build.
set(halay_candidates "${Torch_DIR}/../../..")
foreach(halay_candidate IN LISTS CMAKE_PREFIX_PATH)
  list(APPEND halay_candidates "${halay_candidate}/../..")  # From torch.utils.cmake_prefix_path.
endforeach()
list(APPEND halay_candidates "${CMAKE_CURRENT_LIST_DIR}/../../../../torch" ${halay_torch_hint})
set(halay_libtorch_version "")
set(halay_libtorch_advice "Add Python's torch.utils.cmake_prefix_path to CMAKE_PREFIX_PATH")
foreach(halay_candidate IN LISTS halay_candidates)
  get_filename_component(halay_libtorch_folder "${halay_candidate}" ABSOLUTE)
  if(EXISTS "${halay_libtorch_folder}/lib/libtorch_cpu.so" AND EXISTS "${halay_libtorch_folder}/version.py")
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
  # A program calls neither, but they bring the parts for GPUs.
  set(halay_libraries "")
  foreach(halay_library lib/libtorch.so ../nvidia/nccl/lib/libnccl.so.2)
    get_filename_component(halay_library "${halay_libtorch_folder}/${halay_library}" ABSOLUTE)
    if(EXISTS "${halay_library}")
      list(APPEND halay_libraries "${halay_library}")
    endif()
  endforeach()
  target_link_libraries(halay::libtorch INTERFACE
                        -Wl,--push-state,--no-as-needed ${halay_libraries} -Wl,--pop-state)
endif()
