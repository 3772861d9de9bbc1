target_sources(shoal_objects PRIVATE
  array.c
  attribute.c
  batch.c
  client.c
  client_loop.c
  creation.c
  eager_stream.c
  fanout.c
  lifecycle.c
  operation.c
  optimizer.c
  registry.c
  reply.c
  routing.c
  variable.c
  variable_ops.c)
