/* Shoal: launch, reduce and serve for distributed training.
 *
 * The headers are valid C11 and C++. Conventions:
 * - A function that can fail returns a shoal_code and, if its last argument `error` is not NULL,
 *   describes the cause there. Outputs are set only on success.
 * - Pointer arguments are borrowed until the function returns, unless documented otherwise.
 * - Closing or freeing NULL does nothing.
 * - In an options struct zero means the default, so initialize it with `= {0}`.
 * - The library never exits, aborts, prints to stdout or installs a signal handler. */
#ifndef SHOAL_SHOAL_H
#define SHOAL_SHOAL_H

#include <shoal/error.h>
#include <shoal/types.h>

#include <shoal/client.h>
#include <shoal/driver.h>
#include <shoal/embedding_table.h>
#include <shoal/group.h>
#include <shoal/server.h>

#endif
