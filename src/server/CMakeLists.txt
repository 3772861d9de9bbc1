target_sources(shoal_objects PRIVATE
  acceptor.c
  cluster_spec.c
  refusal_log.c
  replica_host.c
  server.c
  user_filter.c
  vouching_client.c)

# Each subdirectory may include only those before it.
foreach(directory commit core kernels tables tensorflow checkpoint executor native replication)
  add_subdirectory(${directory})
endforeach()
