/* uthash, configured not to exit when out of memory. Check each HASH_ADD with HASH_ADD_FAILED. */
#ifndef SHOAL_BASE_HASH_TABLE_H
#define SHOAL_BASE_HASH_TABLE_H

#define HASH_NONFATAL_OOM 1
#include <uthash.h>

#define HASH_ADD_FAILED(item) ((item)->hh.tbl == nullptr)

#endif
