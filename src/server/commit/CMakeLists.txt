target_sources(shoal_objects PRIVATE
  apply.c
  commit.c
  log.c
  op_history.c
  record.c
  record_stream.c)
