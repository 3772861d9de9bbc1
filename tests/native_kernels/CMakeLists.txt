shoal_test_program(run_kernels run_kernels.c)
shoal_test(test_variables THREADED test_variables.c)
