target_sources(job_tests PRIVATE files_test.cpp)
target_link_libraries(job_tests PRIVATE halay_timeline)
if(NOT HALAY_TORCH)
  return()
endif()

halay_add_torch_program(trainer trainer.cpp)
target_compile_options(trainer PRIVATE -O3)  # That of the precompiled header.
target_sources(job_tests PRIVATE advice_test.cpp exchanges_test.cpp findings_test.cpp
               limits_test.cpp pauses_test.cpp released_format_test.cpp)
target_compile_definitions(job_tests PRIVATE HALAY_TRAINER="$<TARGET_FILE:trainer>")

add_test(NAME browser COMMAND ${PROJECT_SOURCE_DIR}/tests/browser/check ${PROJECT_BINARY_DIR})
set_tests_properties(browser PROPERTIES LABELS browser TIMEOUT 400 SKIP_RETURN_CODE 77 ${busy})
