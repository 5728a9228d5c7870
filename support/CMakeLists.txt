add_library(halay_support STATIC cores.cpp environment.cpp language.cpp shared_library.cpp
            text.cpp)
target_link_libraries(halay_support PUBLIC ${CMAKE_DL_LIBS})
target_include_directories(halay_support PUBLIC ${PROJECT_SOURCE_DIR})

# A library of its own, so that the runtime does not link iconv.
add_library(halay_text_file STATIC text_file.cpp)
target_link_libraries(halay_text_file PUBLIC halay_support PRIVATE Iconv::Iconv)

add_library(halay_command_line STATIC command_line.cpp)
target_link_libraries(halay_command_line PUBLIC halay_support)
target_compile_options(halay_command_line PRIVATE -O1)  # Sooner built, and its speed does not matter.
