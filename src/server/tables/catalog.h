/* The names of a server's embedding tables. Each is a variable in SHOAL_TABLES_CONTAINER whose
 * value is the table's handle. */
#ifndef SHOAL_SERVER_TABLES_CATALOG_H
#define SHOAL_SERVER_TABLES_CATALOG_H

#include "server/tables/table.h"

/* Returns a new handle to the variable that names the table `name`, which need not exist. */
[[nodiscard]] shoal_code shoal_catalog_open_name(const shoal_kernel_env *env, const char *name,
                                                 shoal_tensor **handle, shoal_error *error);

/* Sets `*out` to a new reference to the table `name`, or to nullptr if there is none. */
[[nodiscard]] shoal_code shoal_catalog_find(const shoal_kernel_env *env, const char *name,
                                            shoal_table **out, shoal_error *error);

/* Returns a handle to a new, empty table, which has no name yet. */
[[nodiscard]] shoal_code shoal_catalog_new_table(const shoal_kernel_env *env,
                                                 const Shoal__TableSpec *spec,
                                                 shoal_tensor **handle, shoal_error *error);

#endif
