target_sources(shoal_objects PRIVATE
  address_allowlist.c
  cluster.c
  path_allowlist.c
  settings.c
  user_allowlist.c)
