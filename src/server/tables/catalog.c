#include "server/tables/catalog.h"

#include "server/kernels/variable.h"
#include "server/tables/replica.h"

shoal_code shoal_catalog_open_name(const shoal_kernel_env *env, const char *name,
                                   shoal_tensor **handle, shoal_error *error)
{
    const shoal_variable_spec spec = {
        .container = SHOAL_TABLES_CONTAINER, .name = name, .is_table = true};
    return shoal_variable_open(env->variables, &spec, handle, error);
}

shoal_code shoal_catalog_find(const shoal_kernel_env *env, const char *name, shoal_table **out,
                              shoal_error *error)
{
    shoal_tensor *handle;
    SHOAL_TRY(shoal_catalog_open_name(env, name, &handle, error));
    shoal_variable *variable = shoal_variable_from_table_handle(handle);
    pthread_rwlock_rdlock(&variable->lock);
    *out = variable->value != nullptr ? shoal_table_from_handle(variable->value) : nullptr;
    if (*out != nullptr) {
        shoal_object_retain(&(*out)->resource.object);
    }
    pthread_rwlock_unlock(&variable->lock);
    shoal_tensor_release(handle);
    return SHOAL_OK;
}

shoal_code shoal_catalog_new_table(const shoal_kernel_env *env, const Shoal__TableSpec *spec,
                                   shoal_tensor **handle, shoal_error *error)
{
    shoal_table *table;
    SHOAL_TRY(shoal_table_new_replicated(env, spec, &table, error));
    shoal_code code = shoal_tensor_new_handle(&table->resource, handle, error);
    shoal_table_release(table);
    return code;
}
