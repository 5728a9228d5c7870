add_executable(halay-report collector.cpp comparison.cpp cost_table.cpp findings.cpp html.cpp
               json.cpp main.cpp phrases.cpp reader.cpp summary.cpp text.cpp)
target_compile_definitions(halay-report PRIVATE HALAY_VERSION="${PROJECT_VERSION}")
target_compile_options(halay-report PRIVATE $<$<CONFIG:Release>:-O2>)  # As fast, and sooner built.
target_link_libraries(halay-report PRIVATE halay_support CLI11::CLI11 nlohmann_json::nlohmann_json)
install(TARGETS halay-report)
add_dependencies(halay_programs halay-report)
