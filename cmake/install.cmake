# What `cmake --install` gives C++ users. A wheel leaves out this component.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME library)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/mxfour)
install(DIRECTORY include/mxfour TYPE INCLUDE)
install(TARGETS mxfour EXPORT mxfour INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
if(TARGET mxfour_convert)
  set_target_properties(mxfour_convert PROPERTIES EXPORT_NAME checkpoint)
  set_target_properties(mxfour_loading PROPERTIES EXPORT_NAME loading)
  install(TARGETS mxfour_convert mxfour_loading EXPORT mxfour INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
  install(TARGETS mxfour-ckpt)
endif()
install(EXPORT mxfour NAMESPACE mxfour:: FILE targets.cmake DESTINATION ${package_dir})

configure_file(cmake/mxfour-config.cmake.in mxfour-config.cmake @ONLY)
write_basic_package_version_file(mxfour-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES
  ${PROJECT_BINARY_DIR}/mxfour-config.cmake
  ${PROJECT_BINARY_DIR}/mxfour-config-version.cmake
  DESTINATION ${package_dir})
