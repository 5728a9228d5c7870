include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/halay)
install(EXPORT halay-runtime NAMESPACE halay:: DESTINATION ${package_dir})
if(HALAY_TORCH)
  install(EXPORT halay-torch NAMESPACE halay:: DESTINATION ${package_dir})
endif()
configure_package_config_file(cmake/halay-config.cmake.in halay-config.cmake
                              INSTALL_DESTINATION ${package_dir})
write_basic_package_version_file(halay-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/halay-config.cmake
              ${PROJECT_BINARY_DIR}/halay-config-version.cmake DESTINATION ${package_dir})
