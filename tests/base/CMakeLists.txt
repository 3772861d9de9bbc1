shoal_test(test_error test_error.c)
shoal_test(test_secret test_secret.c)
shoal_test(test_pool THREADED test_pool.c)
