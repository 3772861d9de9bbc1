#include <unistd.h>

#include "base/error.h"
#include "server/checkpoint/checkpoint.h"
#include "server/checkpoint/data_file.h"
#include "server/checkpoint/publish.h"
#include "server/checkpoint/slice.h"

typedef struct save_state {
    shoal_data_file data;
    shoal_index_builder index;
} save_state;

static shoal_code save_tensor(save_state *save, shoal_string name, shoal_string slice_text,
                              const shoal_tensor *tensor, shoal_error *error)
{
    if (name.size_bytes == 0 || tensor->dtype == SHOAL_RESOURCE) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "the name must not be empty, and the tensor must not be a resource");
    }
    shoal_shape full_shape = tensor->shape;
    shoal_tensor_slice slice = {.shape = tensor->shape};
    if (slice_text.size_bytes > 0) {
        SHOAL_TRY(shoal_tensor_slice_parse(slice_text, &full_shape, &slice, error));
    }
    if (!shoal_shape_equal(&slice.shape, &tensor->shape)) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "the slice \"%s\" does not have shape %s",
                          slice_text.data, shoal_shape_format(&tensor->shape).text);
    }
    shoal_index_entry entry;
    SHOAL_TRY(shoal_data_file_append(&save->data, tensor, &entry, error));
    return shoal_index_add_slice(&save->index, name, &full_shape, &slice, &entry, error);
}

shoal_code shoal_checkpoint_save(const shoal_path_allowlist *allowlist, const char *prefix,
                                 const shoal_tensor *names, const shoal_tensor *slices,
                                 shoal_tensor *const *tensors, shoal_error *error)
{
    size_t numeric_bytes = 0;
    for (size_t i = 0; i < names->count; i++) {
        numeric_bytes +=
            shoal_dtype_is_object(tensors[i]->dtype) ? 0 : shoal_tensor_bytes(tensors[i]);
    }
    save_state save = {};
    SHOAL_TRY(shoal_output_create(prefix, numeric_bytes, &save.data.output, error));

    shoal_code code = SHOAL_OK;
    for (size_t i = 0; i < names->count && code == SHOAL_OK; i++) {
        shoal_string name = shoal_tensor_get_string(names, i);
        code = save_tensor(&save, name, shoal_tensor_get_string(slices, i), tensors[i], error);
        if (code != SHOAL_OK) {
            shoal_error_prefix(error, "cannot save \"%s\"", name.data);
        }
    }
    code = shoal_output_close(&save.data.output, code, error);

    char *source = save.data.output.name.text;
    if (code == SHOAL_OK) {
        code = shoal_checkpoint_publish(allowlist, prefix, &save.index, &source, 1, error);
    }
    if (code != SHOAL_OK) {
        unlink(source);
    }
    shoal_outgoing_clear(&save.data.messages);
    shoal_index_builder_clear(&save.index);
    return code;
}
