target_sources(shoal_objects PRIVATE
  backup.c
  primary.c
  protocol.c
  replica.c)
