#include "library.h"

#include "base/error.h"

shoal_code library_open(shoal_benchmark_target *out, shoal_error *error)
{
    shoal_group *group = nullptr;
    SHOAL_TRY(shoal_group_open(nullptr, &group, error));
    *out = shoal_benchmark_target_from_group(group);
    return SHOAL_OK;
}

void library_close(shoal_benchmark_target *target)
{
    shoal_group_close(target->context);
}
