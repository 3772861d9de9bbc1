/* Reads tensors, or slices of them, from a checkpoint. */
#ifndef SHOAL_SERVER_CHECKPOINT_READER_H
#define SHOAL_SERVER_CHECKPOINT_READER_H

#include "server/checkpoint/files.h"
#include "server/checkpoint/index.h"

constexpr int32_t SHOAL_READER_FILE_CACHE_SIZE = 16;

typedef struct shoal_open_data_file {
    bool is_open;
    int32_t number;
    shoal_input_file file;
} shoal_open_data_file;

typedef struct shoal_checkpoint_reader {
    const shoal_path_allowlist *allowlist;
    const char *prefix;
    shoal_index index;
    shoal_proto_arena arena; /* Holds the entries of the current tensor. */
    shoal_open_data_file shards[SHOAL_READER_FILE_CACHE_SIZE]; /* A direct-mapped cache. */
} shoal_checkpoint_reader;

/* `prefix` must outlive the reader. On success the caller must close it. */
[[nodiscard]] shoal_code shoal_checkpoint_reader_open(const shoal_path_allowlist *allowlist,
                                                      const char *prefix,
                                                      shoal_checkpoint_reader *out,
                                                      shoal_error *error);
void shoal_checkpoint_reader_close(shoal_checkpoint_reader *reader);

/* Reads `slice` of the tensor `name`, which must have `dtype` and `full_shape`. If `slice` is
 * nullptr, reads the whole tensor, of any shape. */
[[nodiscard]] shoal_code shoal_checkpoint_reader_read(shoal_checkpoint_reader *reader,
                                                      shoal_string name, shoal_dtype dtype,
                                                      const shoal_shape *full_shape,
                                                      const shoal_tensor_slice *slice,
                                                      shoal_tensor **out, shoal_error *error);

#endif
