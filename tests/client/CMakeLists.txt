shoal_test(test_client THREADED test_client.c server_fixture.c)
shoal_test(test_client_optimizers test_optimizers.c server_fixture.c)
shoal_test(test_client_recovery THREADED test_recovery.c server_fixture.c)
