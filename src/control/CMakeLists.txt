target_sources(shoal_objects PRIVATE
  auth_client.c
  auth_handshake.c
  auth_protocol.c
  auth_server.c
  driver_location.c
  reconnector.c
  voucher.c)
