target_sources(shoal_command_objects PRIVATE
  agent/agent.c
  agent/agent_main.c
  agent/port_reservation.c
  agent/process.c
  agent/proxy_exemption.c
  agent/signal_targets.c
  agent/slot_table.c
  agent/supervisor.c
  agent/task_command.c
  agent/terminal_input.c
  backends/local.c
  backends/registry.c
  backends/slurm/distribution.c
  backends/slurm/gres.c
  backends/slurm/slurm.c
  backends/slurm/variables.c
  backends/yarn/application_master.c
  backends/yarn/bundle_pack.c
  backends/yarn/bundle_unpack.c
  backends/yarn/client.c
  backends/yarn/failure_policy.c
  backends/yarn/jvm.c
  backends/yarn/resource_request.c
  backends/yarn/submit.c
  client/attach.c
  client/control_client.c
  client/submitter_voucher.c
  job/job_config.c
  job/job_record.c
  job/job_status.c
  job/log_stream_id.c
  job/secret_file.c
  job/staging.c
  launcher.c
  logs/console.c
  logs/line_merger.c
  logs/log_client.c
  logs/log_reader.c
  logs/log_service.c
  logs/log_writer.c
  util/gpu_pool.c
  util/host_address.c
  util/signals.c
  util/string_list.c)

# On YARN the command also ships libshoal, which it locates relative to its own path.
file(RELATIVE_PATH library_from_command ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_property(SOURCE backends/yarn/bundle_pack.c TARGET_DIRECTORY shoal_command_objects PROPERTY COMPILE_DEFINITIONS
  SHOAL_LIBRARY_FROM_COMMAND="${library_from_command}"
  SHOAL_LIBRARY_NAME="libshoal.so.${PROJECT_VERSION_MAJOR}")
