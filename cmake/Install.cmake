include(CMakePackageConfigHelpers)

# Installed if Maven has built it. The command finds it in ../share/shoal, relative to itself.
set(SHOAL_YARN_JAR ${PROJECT_SOURCE_DIR}/java/yarn/target/shoal-yarn.jar)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/shoal)
install(TARGETS shoal shoal_static EXPORT shoal)
install(TARGETS shoal_command)
install(DIRECTORY include/shoal TYPE INCLUDE)
install(FILES LICENSE TYPE DOC RENAME copyright)
install(FILES packaging/licenses/openssl.txt packaging/licenses/uthash.txt
  DESTINATION ${CMAKE_INSTALL_DOCDIR}/licenses)
install(FILES ${SHOAL_YARN_JAR} DESTINATION share/shoal OPTIONAL)

install(EXPORT shoal NAMESPACE shoal:: FILE shoalTargets.cmake DESTINATION ${package_dir})
write_basic_package_version_file(shoalConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES cmake/shoalConfig.cmake cmake/Dependencies.cmake
  ${PROJECT_BINARY_DIR}/shoalConfigVersion.cmake DESTINATION ${package_dir})

# Paths are relative to the .pc file, so that `cmake --install --prefix` and moving the tree work.
file(RELATIVE_PATH pc_to_includedir
  ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
list(JOIN shoal_dependencies_LDFLAGS " " pc_private_libraries)
configure_file(cmake/shoal.pc.in shoal.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/shoal.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
