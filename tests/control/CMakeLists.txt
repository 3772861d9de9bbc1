shoal_test(test_auth_stream test_auth_stream.c)
shoal_test(test_driver_auth test_driver_auth.c)
