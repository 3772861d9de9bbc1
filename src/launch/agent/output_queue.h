/* The tasks' output from when the agent reads it until a driver has acknowledged it. The oldest
 * part is in memory, and the rest in a temporary file. */
#ifndef SHOAL_LAUNCH_AGENT_OUTPUT_QUEUE_H
#define SHOAL_LAUNCH_AGENT_OUTPUT_QUEUE_H

#include "launch/job/log_stream_id.h"

constexpr size_t SHOAL_OUTPUT_MEMORY_BYTES_MAX = 8 * SHOAL_MIB;
constexpr uint64_t SHOAL_OUTPUT_FILE_BYTES_MAX = 16 * SHOAL_GIB;

typedef struct shoal_output_header {
    shoal_log_stream_id stream;
    uint32_t size_bytes; /* 0 marks the end of the stream. */
    uint64_t offset;     /* In the stream. */
} shoal_output_header;

typedef struct shoal_output_chunk {
    struct shoal_output_chunk *prev, *next;
    shoal_output_header header;
    char data[];
} shoal_output_chunk;

/* Initialize it with shoal_output_queue_init. Only the two counts are public. */
typedef struct shoal_output_queue {
    uint64_t total_bytes;
    uint64_t unacknowledged_bytes; /* The part that was sent. */

    shoal_output_chunk *chunks;
    shoal_output_chunk *first_unsent;
    size_t memory_bytes;
    const char *directory;
    int file_fd;
    uint64_t file_start; /* The file's chunks are between these two offsets. */
    uint64_t file_end;
    bool has_warned;
} shoal_output_queue;

/* The file is created in `directory`, which must outlive the queue, or else in TMPDIR. */
void shoal_output_queue_init(shoal_output_queue *queue, const char *directory);
void shoal_output_queue_destroy(shoal_output_queue *queue);

/* Copies `data`. If there is no space for it, drops it with one warning. */
void shoal_output_queue_add(shoal_output_queue *queue, const shoal_output_header *header,
                            const char *data);

bool shoal_output_queue_has_unsent(const shoal_output_queue *queue);

/* Marks the next chunk as sent and returns it, or returns nullptr if there is none. The chunk is
 * valid until the next call of a function that changes the queue. */
const shoal_output_chunk *shoal_output_queue_take(shoal_output_queue *queue);

/* Frees the oldest `size_bytes` that were sent. */
void shoal_output_queue_acknowledge(shoal_output_queue *queue, uint64_t size_bytes);

/* Marks everything as unsent, for a new connection. */
void shoal_output_queue_rewind(shoal_output_queue *queue);

/* Moves the contents to log files of at most `log_bytes_max` in the queue's directory, or in a new
 * one in TMPDIR, and logs where they are. For output that no driver will receive. */
void shoal_output_queue_save(shoal_output_queue *queue, uint64_t log_bytes_max);

#endif
