# A function, like the runtime's, so that the tests can build copies under sanitizers.
function(halay_add_timeline target)
  set(here ${CMAKE_CURRENT_FUNCTION_LIST_DIR})
  set(sources events.cpp late_exit.cpp link.cpp recorder.cpp scheduler.cpp stages.cpp
      trace_file.cpp)
  list(TRANSFORM sources PREPEND ${here}/record/)
  add_library(${target} STATIC ${sources})
  target_include_directories(${target} PUBLIC ${PROJECT_SOURCE_DIR})
  target_link_libraries(${target} PRIVATE halay_support nlohmann_json::nlohmann_json Threads::Threads)
endfunction()

halay_add_timeline(halay_timeline)
add_subdirectory(report)
