target_sources(shoal_objects PRIVATE
  checksum.c
  files.c
  index.c
  kernels.c
  merge.c
  publish.c
  restore.c
  save.c
  slice.c
  sstable.c)
