add_executable(logistic_regression logistic_regression.c dataset.c)
target_link_libraries(logistic_regression PRIVATE shoal::shoal m)
