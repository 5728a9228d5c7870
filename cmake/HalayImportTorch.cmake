# The LibTorch inside a torch package of Python's. Its own CMake package insists on a CUDA toolkit
# for pip's usual build, so this takes its place, in pip's build and in projects that use the result.

# Sets `result` to the folder of the headers, which conda keeps outside the package.
function(halay_find_torch_headers result folder)
  foreach(candidate ${folder}/include ${folder}/../../../../include)
    if(EXISTS ${candidate}/torch/csrc/api/include/torch/version.h)
      get_filename_component(candidate ${candidate} ABSOLUTE)
      set(${result} ${candidate} PARENT_SCOPE)
      return()
    endif()
  endforeach()
  set(${result} "" PARENT_SCOPE)
endfunction()

function(halay_import_torch folder headers)
  add_library(halay::libtorch INTERFACE IMPORTED)
  target_include_directories(halay::libtorch INTERFACE ${headers} ${headers}/torch/csrc/api/include)
  target_link_libraries(halay::libtorch INTERFACE ${folder}/lib/libtorch_cpu.so ${folder}/lib/libc10.so)
  # Some linkers do not follow these libraries' own search paths to CUDA's.
  target_link_options(halay::libtorch INTERFACE LINKER:--allow-shlib-undefined)
endfunction()
