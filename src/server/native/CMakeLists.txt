target_sources(shoal_objects PRIVATE
  eager_context.c
  eager_operation.c
  eager_service.c
  engine.c
  enqueue.c
  graph_service.c
  handle_table.c
  io_thread.c
  methods.c
  request.c
  resource_kinds.c
  restart_state.c
  session_table.c
  shard_directory.c
  shard_gate.c
  worker_service.c)
