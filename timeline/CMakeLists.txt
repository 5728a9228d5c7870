# A function, like the runtime's, so that the tests can build copies under sanitizers.
function(halay_add_timeline target)
  set(here ${CMAKE_CURRENT_FUNCTION_LIST_DIR})
  add_library(${target} STATIC ${here}/record/events.cpp ${here}/record/recorder.cpp ${here}/record/stages.cpp
              ${here}/record/trace_file.cpp)
  target_include_directories(${target} PUBLIC ${PROJECT_SOURCE_DIR})
  target_link_libraries(${target} PRIVATE nlohmann_json::nlohmann_json Threads::Threads)
endfunction()

halay_add_timeline(halay_timeline)
add_subdirectory(report)
