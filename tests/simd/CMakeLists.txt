shoal_test(test_reduce test_reduce.c reference_reduce.c)
shoal_test(test_half test_half.c)
target_link_libraries(test_reduce PRIVATE m)
target_link_libraries(test_half PRIVATE m)
