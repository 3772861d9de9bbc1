shoal_test_program(allocation_sweep alloc_fault.c scenarios.c sweep.c)
foreach(function malloc calloc realloc reallocarray aligned_alloc strdup strndup asprintf vasprintf
    mmap pthread_create nghttp2_session_client_new2 nghttp2_session_server_new2)
  target_link_options(allocation_sweep PRIVATE LINKER:--wrap=${function})
endforeach()
