# A downstream project that uses an installed Shoal.
cmake_minimum_required(VERSION 3.21)
project(consumer C)

find_package(shoal 0.1 REQUIRED COMPONENTS ${COMPONENTS})
add_executable(job job.c)
target_link_libraries(job PRIVATE shoal::${LIBRARY})
