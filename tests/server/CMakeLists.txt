shoal_test(test_server_life THREADED test_life.c)
shoal_test(test_server_definitions test_definitions.c)
shoal_test(test_tensor_codec test_tensor_codec.c)
