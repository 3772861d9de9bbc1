shoal_test(test_path_allowlist test_path_allowlist.c)
shoal_test(test_checkpoint_sstable test_sstable.c)
shoal_test(test_checkpoint_files THREADED test_files.c)
target_link_options(test_checkpoint_files PRIVATE LINKER:--wrap=rename,--wrap=link,--wrap=unlink)
