target_sources(shoal_objects PRIVATE
  catalog.c
  column.c
  gather.c
  initializer.c
  kernels.c
  key_index.c
  replica.c
  row_snapshot.c
  row_store.c
  table.c
  update.c)
