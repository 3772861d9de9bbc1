target_sources(shoal_command PRIVATE main.c)
target_sources(shoal_command_objects PRIVATE
  agent.c
  bench.c
  build_config.c
  command.c
  detach.c
  help.c
  job_control.c
  job_options.c
  kubernetes.c
  logs.c
  man_page.c
  measure.c
  option_parsers.c
  resume.c
  run.c
  serve.c
  slurm.c
  status.c
  suggest.c
  table.c
  workload.c
  yarn.c)

# The command prints its own man page and completions, which a cross build cannot have it do.
if(NOT CMAKE_CROSSCOMPILING)
  set(man_page ${PROJECT_BINARY_DIR}/shoal.1)
  set(completion ${PROJECT_BINARY_DIR}/shoal.bash)
  add_custom_command(OUTPUT ${man_page} ${completion}
    COMMAND shoal_command man-page > ${man_page}
    COMMAND shoal_command completion > ${completion}
    DEPENDS shoal_command)
  if(NOT SHOAL_SANITIZE)
    add_custom_target(shoal_manual ALL DEPENDS ${man_page} ${completion})
  endif()
  install(FILES ${man_page} DESTINATION ${CMAKE_INSTALL_MANDIR}/man1 OPTIONAL)
  install(FILES ${completion} DESTINATION ${CMAKE_INSTALL_DATADIR}/bash-completion/completions
    RENAME shoal OPTIONAL)
endif()
