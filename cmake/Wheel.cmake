# Install rules for the contents of the wheel, other than python/shoal.
install(TARGETS shoal_python LIBRARY DESTINATION shoal COMPONENT python)
install(FILES ${PROJECT_SOURCE_DIR}/python/_shoal_torch.py DESTINATION . COMPONENT python)

# The command is installed as wheel data, with its own copies of the shared libraries. If it were
# installed as a script, auditwheel would replace it with a Python wrapper, which adds interpreter
# startup to every invocation.
set_target_properties(shoal_command PROPERTIES INSTALL_RPATH $ORIGIN/../libexec/shoal)
target_link_options(shoal_command PRIVATE LINKER:--disable-new-dtags)
install(TARGETS shoal_command RUNTIME DESTINATION ${SKBUILD_DATA_DIR}/bin COMPONENT python)
install(DIRECTORY ${SHOAL_BUNDLE_DIR}/ DESTINATION ${SKBUILD_DATA_DIR}/libexec/shoal
  COMPONENT python FILES_MATCHING PATTERN lib*.so.* PATTERN licenses EXCLUDE)
install(FILES ${SHOAL_YARN_JAR} DESTINATION ${SKBUILD_DATA_DIR}/share/shoal
  COMPONENT python OPTIONAL)
