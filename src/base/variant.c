#include "base/variant.h"

#include "base/error.h"

const shoal_live_variant *shoal_tensor_get_live_variant(const shoal_tensor *variants, size_t index)
{
    const shoal_object *element = ((shoal_object **)variants->data)[index];
    return shoal_object_is_string(element) ? nullptr : (const shoal_live_variant *)element;
}

static shoal_code serialize_in_place(shoal_tensor *variants, shoal_error *error)
{
    for (size_t i = 0; i < variants->count; i++) {
        const shoal_live_variant *live = shoal_tensor_get_live_variant(variants, i);
        if (live != nullptr) {
            shoal_tensor *serialized;
            SHOAL_TRY(live->serialize(live, &serialized, error));
            shoal_elements_copy(SHOAL_VARIANT, (shoal_object **)variants->data + i,
                                serialized->data, 1);
            shoal_tensor_release(serialized);
        }
    }
    return SHOAL_OK;
}

shoal_code shoal_tensor_serialize_variants(const shoal_tensor *variants, shoal_tensor **out,
                                           shoal_error *error)
{
    shoal_tensor *copy;
    SHOAL_TRY(shoal_tensor_copy(variants, &copy, error));
    shoal_code code = serialize_in_place(copy, error);
    if (code != SHOAL_OK) {
        shoal_tensor_release(copy);
        return code;
    }
    *out = copy;
    return SHOAL_OK;
}
