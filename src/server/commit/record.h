/* A record of a shard's log: the serialized form of one commit.
 *
 * Its body is a shoal_record_header followed by entries, each a shoal_record_entry followed by its
 * tensors. The elements of a large numeric tensor are not in the body but in an attachment, which
 * references the tensor. Integers are in the hosts' byte order, as in TensorFlow's protocol. */
#ifndef SHOAL_SERVER_COMMIT_RECORD_H
#define SHOAL_SERVER_COMMIT_RECORD_H

#include "base/tensor.h"

typedef enum shoal_record_flag : uint32_t {
    SHOAL_RECORD_COPY = 1,     /* Only for the backup that is being filled. */
    SHOAL_RECORD_COPY_END = 2, /* That backup is complete once it has applied this record. */
} shoal_record_flag;

typedef struct shoal_record_header {
    uint64_t body_bytes; /* Includes the header. */
    uint32_t attachment_count;
    uint32_t flags;
} shoal_record_header;

typedef enum shoal_entry_verb : uint32_t {
    SHOAL_ENTRY_CREATE, /* `type` is the resource's kind, and the tensor its definition. */
    SHOAL_ENTRY_CHANGE,
    SHOAL_ENTRY_DROP,
} shoal_entry_verb;

typedef struct shoal_record_entry {
    uint64_t resource_id;
    uint64_t owner_id; /* With SHOAL_ENTRY_CREATE. */
    uint32_t verb;
    uint32_t type;
    uint64_t tensor_count;
} shoal_record_entry;

typedef struct shoal_attachment {
    uint64_t size_bytes;
    void *data;
    shoal_tensor *tensor; /* Owns `data` on a primary. */
    shoal_buffer *buffer; /* Owns `data` on a backup. */
} shoal_attachment;

/* After it is appended to a log, only one thread at a time uses a record. */
typedef struct shoal_log_record {
    struct shoal_log_record *next;
    size_t reference_count;
    uint64_t position; /* Consecutive in a log, from 1. */
    uint64_t created_ms;
    shoal_record_header header;
    uint8_t *body;
    size_t body_capacity;
    bool is_received; /* If so, `body` is from shoal_pool_alloc_message(). */
    shoal_attachment *attachments;
    size_t attachment_capacity;
} shoal_log_record;

/* Returns a record without entries that has one reference, or nullptr if out of memory. */
shoal_log_record *shoal_record_new(uint32_t flags);

/* `record` may be nullptr. */
void shoal_record_release(shoal_log_record *record);

/* Appends `entry` and its `tensors`, which are borrowed. A handle is stored as its resource's id.
 * Returns false if a tensor is nullptr or an allocation fails; `record` is then unusable. */
[[nodiscard]] bool shoal_record_add_entry(shoal_log_record *record, const shoal_record_entry *entry,
                                          shoal_tensor *const *tensors);

/* Writes the header to the body. No entry may be added afterwards. */
void shoal_record_finish_body(shoal_log_record *record);

/* Reads the entries of a record that may be malformed. */
typedef struct shoal_record_reader {
    const shoal_log_record *record;
    /* Returns the resource `id`, borrowed, or nullptr. */
    shoal_resource *(*find_resource)(void *context, uint64_t id);
    void *context;
    size_t offset; /* Past the header. Initially 0, as is the next field. */
    size_t attachment_index;
} shoal_record_reader;

bool shoal_record_reader_is_done(const shoal_record_reader *reader);
[[nodiscard]] shoal_code shoal_record_read_entry(shoal_record_reader *reader,
                                                 shoal_record_entry *out, shoal_error *error);

/* A value that could not be replicated becomes a handle that every op rejects. */
[[nodiscard]] shoal_code shoal_record_read_tensor(shoal_record_reader *reader, shoal_tensor **out,
                                                  shoal_error *error);

#endif
