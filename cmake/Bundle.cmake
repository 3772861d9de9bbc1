# The bundle is a directory with the shared libraries that Shoal links and their licences, which the
# jar and the wheel include. Distributions' static archives of these libraries are missing or not
# position-independent. The target `shoal_bundle` populates the directory.
set(SHOAL_BUNDLE_DIR ${PROJECT_BINARY_DIR}/bundle)

add_custom_target(shoal_bundle
  COMMAND ${CMAKE_COMMAND}
    -DPROGRAM=$<TARGET_FILE:shoal_command> -DOUTPUT_DIRECTORY=${SHOAL_BUNDLE_DIR}
    -P ${PROJECT_SOURCE_DIR}/cmake/CopyLibraries.cmake
  COMMAND ${CMAKE_COMMAND} -E copy_directory
    ${PROJECT_SOURCE_DIR}/packaging/licenses ${SHOAL_BUNDLE_DIR}/licenses
  DEPENDS shoal_command
  VERBATIM)

# The jar's libshoal.so. It is linked into the bundle, and needs only glibc from outside it.
add_library(shoal_jar_library MODULE EXCLUDE_FROM_ALL $<TARGET_OBJECTS:shoal_objects>)
add_dependencies(shoal_jar_library shoal_bundle)
set_target_properties(shoal_jar_library PROPERTIES
  OUTPUT_NAME shoal
  LIBRARY_OUTPUT_DIRECTORY ${SHOAL_BUNDLE_DIR}
  BUILD_WITH_INSTALL_RPATH ON
  INSTALL_RPATH $ORIGIN
  INSTALL_RPATH_USE_LINK_PATH OFF)
shoal_embed_openssl(shoal_jar_library)
target_link_libraries(shoal_jar_library PRIVATE ${SHOAL_LIBRARIES})
target_link_options(shoal_jar_library PRIVATE
  LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map
  LINKER:--as-needed
  # DT_RPATH, unlike DT_RUNPATH, precedes LD_LIBRARY_PATH, where a cluster may have other versions.
  LINKER:--disable-new-dtags
  # Internal calls must not resolve to another libshoal in the same process.
  LINKER:-Bsymbolic-functions
  # Its threads may outlive the class loader, so it is never unloaded.
  LINKER:-z,nodelete)
