# halay-bench has the same frame.
add_library(halay_example_program STATIC program.cpp)
target_link_libraries(halay_example_program PUBLIC halay_command_line halay::runtime)
if(NOT HALAY_EXAMPLES)
  return()
endif()

find_package(ZLIB REQUIRED)
add_library(halay_example_data STATIC data.cpp)
target_include_directories(halay_example_data PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(halay_example_data PRIVATE halay_text_file ZLIB::ZLIB)

foreach(example allreduce demo elastic mnist resnet50 resume)
  halay_add_torch_program(halay-${example} ${example}.cpp)
  target_link_libraries(halay-${example} PRIVATE halay_example_program halay_example_data)
  add_dependencies(halay_programs halay-${example})
  install(TARGETS halay-${example})
endforeach()
set_source_files_properties(demo.cpp PROPERTIES
                            COMPILE_DEFINITIONS HALAY_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
