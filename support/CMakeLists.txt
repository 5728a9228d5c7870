add_library(halay_support STATIC cores.cpp environment.cpp language.cpp text.cpp)
target_include_directories(halay_support PUBLIC ${PROJECT_SOURCE_DIR})

# A library of its own, so that the runtime does not link iconv.
add_library(halay_text_file STATIC text_file.cpp)
target_link_libraries(halay_text_file PUBLIC halay_support PRIVATE Iconv::Iconv)
