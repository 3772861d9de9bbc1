target_sources(shoal_objects PRIVATE
  channel_cache.c
  client_context.c
  execution.c
  function_library.c
  function_run.c
  invoke.c
  operator.c
  plan.c
  plan_frames.c
  plan_fusion.c
  propagator.c
  rendezvous.c
  request_context.c
  send_recv.c
  step_trace.c
  thread_pool.c)
