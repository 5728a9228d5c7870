set(tools CXX=${CMAKE_CXX_COMPILER} CMAKE=${CMAKE_COMMAND})
add_test(NAME install COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check ${PROJECT_BINARY_DIR})
set_tests_properties(install PROPERTIES TIMEOUT 600 LABELS install ${busy_and_long}
                     ENVIRONMENT "${tools}")
if(NOT HALAY_WITH_PYTHON)
  return()
endif()

set(pytest ${Python_EXECUTABLE} -B -m pytest -q --color=no --tb=short -p no:cacheprovider
    ${CMAKE_CURRENT_SOURCE_DIR})
set(environment ${tools} HALAY_BUILD=${PROJECT_BINARY_DIR} "RES_OPTIONS=timeout:1 attempts:1")
add_test(NAME install.package COMMAND ${pytest} -m "not pip")
set_tests_properties(install.package PROPERTIES TIMEOUT 600 LABELS install ${busy_and_long}
                     ENVIRONMENT "${environment}")

# Only `ctest -C pip` runs this.
add_test(NAME install.pip COMMAND ${pytest} -m pip CONFIGURATIONS pip)
set_tests_properties(install.pip PROPERTIES TIMEOUT 7200 LABELS pip RUN_SERIAL ON
                     ENVIRONMENT "${environment}")
