target_sources(shoal_objects PRIVATE
  array.c
  cgroup.c
  clock.c
  cpu_limit.c
  error.c
  fd_limit.c
  file.c
  log.c
  memory_limit.c
  parallel.c
  pool.c
  secret.c
  shape.c
  tensor.c
  thread.c
  types.c
  variant.c)
