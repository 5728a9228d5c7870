add_library(halay_support STATIC cores.cpp text.cpp)
target_include_directories(halay_support PUBLIC ${PROJECT_SOURCE_DIR})
