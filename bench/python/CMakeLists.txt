add_library(python_c_loop MODULE c_loop.c)
target_link_libraries(python_c_loop PRIVATE shoal_static)
target_link_options(python_c_loop PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(python_c_loop PROPERTIES PREFIX "" LIBRARY_OUTPUT_DIRECTORY .)
