#include "server/tensorflow/c_api/c_api.h"

#include <dlfcn.h>
#include <string.h>

#include "base/error.h"

const char *shoal_tf_find_loaded_library(void)
{
    static const char *const names[] = {SHOAL_TF_LIBRARY_NAMES};
    for (size_t i = 0; i < SHOAL_COUNT_OF(names); i++) {
        if (dlopen(names[i], RTLD_LAZY | RTLD_NOLOAD) != nullptr) {
            return names[i];
        }
    }
    return nullptr;
}

shoal_code shoal_tf_load(const char *library, shoal_tf_api *out, shoal_error *error)
{
    static const struct {
        const char *name;
        size_t offset;
    } functions[] = {
#define ROW(result, name, ...) {#name, offsetof(shoal_tf_api, name)},
        SHOAL_TF_FUNCTIONS(ROW)
#undef ROW
    };

    void *handle = dlopen(library, RTLD_LAZY | RTLD_LOCAL);
    if (handle == nullptr) {
        return shoal_fail(error, SHOAL_FAILED_PRECONDITION, "cannot load libtensorflow: %s",
                          dlerror());
    }
    for (size_t i = 0; i < SHOAL_COUNT_OF(functions); i++) {
        void *function = dlsym(handle, functions[i].name);
        if (function == nullptr) {
            return shoal_fail(error, SHOAL_FAILED_PRECONDITION,
                              "%s is not a compatible libtensorflow: it lacks the symbol %s",
                              library, functions[i].name);
        }
        memcpy((char *)out + functions[i].offset, &function, sizeof function);
    }
    return SHOAL_OK;
}

shoal_code shoal_tf_check_status(const shoal_tf_api *tf, const TF_Status *status,
                                 shoal_error *error)
{
    shoal_code code = (shoal_code)tf->TF_GetCode(status);
    return code == SHOAL_OK ? SHOAL_OK : shoal_fail(error, code, "%s", tf->TF_Message(status));
}
