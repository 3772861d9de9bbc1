foreach(name simulated_job timed_steps)
  add_executable(failover_${name} ${name}.c)
  target_link_libraries(failover_${name} PRIVATE shoal_internal shoal_static)
endforeach()
add_custom_target(failover_bench
  DEPENDS shoal_command collectives_recovery failover_simulated_job failover_timed_steps)
