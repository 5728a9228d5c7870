add_executable(halay-report main.cpp
               load/collector.cpp summary/cost_table.cpp summary/filter_check.cpp
               summary/notes.cpp summary/optimizer_names.cpp summary/pause_list.cpp
               summary/pauses.cpp summary/reader.cpp summary/summary.cpp
               load/round_ledger.cpp load/round_splitter.cpp load/summarize.cpp output/changes.cpp
               findings/comparison.cpp findings/exchanges.cpp findings/failure.cpp
               findings/findings.cpp findings/forecast.cpp
               findings/hardware.cpp findings/pause.cpp findings/slow_steps.cpp
               findings/wrong_training.cpp
               output/html.cpp output/json.cpp output/phrases.cpp output/text.cpp)
target_compile_definitions(halay-report PRIVATE HALAY_VERSION="${PROJECT_VERSION}")
target_compile_options(halay-report PRIVATE $<$<CONFIG:Release>:-O2>)  # As fast, and sooner built.
target_link_libraries(halay-report PRIVATE halay_command_line nlohmann_json::nlohmann_json)
install(TARGETS halay-report)
add_dependencies(halay_programs halay-report)
