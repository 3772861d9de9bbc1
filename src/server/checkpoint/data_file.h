/* Writes tensors to a data file of a checkpoint. */
#ifndef SHOAL_SERVER_CHECKPOINT_DATA_FILE_H
#define SHOAL_SERVER_CHECKPOINT_DATA_FILE_H

#include "rpc/codec/zero_copy_codec.h"
#include "server/checkpoint/files.h"
#include "server/checkpoint/index.h"

/* Zero it, and create `output`. At the end close `output`, and clear `messages`. */
typedef struct shoal_data_file {
    shoal_output_file output;
    size_t size_bytes;
    shoal_outgoing_message messages; /* Holds the shapes of the entries. */
} shoal_data_file;

/* Appends the elements of `tensor`, and describes them in `*entry`, whose `shard_id` is 0. */
[[nodiscard]] shoal_code shoal_data_file_append(shoal_data_file *file, const shoal_tensor *tensor,
                                                shoal_index_entry *entry, shoal_error *error);

/* Appends the numeric elements of `entry` from `source`, and extends `*crc`. Verifies their
 * checksum. */
[[nodiscard]] shoal_code shoal_data_file_copy(shoal_data_file *file, const shoal_input_file *source,
                                              const shoal_index_entry *entry, uint32_t *crc,
                                              shoal_error *error);

#endif
