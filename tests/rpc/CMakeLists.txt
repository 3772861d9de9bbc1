shoal_test(test_call test_call.c fixture.c test_service.c)
