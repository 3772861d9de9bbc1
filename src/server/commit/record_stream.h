/* Records as a stream of bytes that may be split anywhere. A record is a sequence of segments: its
 * body, and then the size and the data of each attachment. */
#ifndef SHOAL_SERVER_COMMIT_RECORD_STREAM_H
#define SHOAL_SERVER_COMMIT_RECORD_STREAM_H

#include <sys/uio.h>

#include "server/commit/record.h"

/* A byte of a record. Zeroed, it is the first. */
typedef struct shoal_record_cursor {
    size_t segment;
    size_t offset;
} shoal_record_cursor;

/* Returns up to `size_bytes_max` contiguous bytes at `*cursor`, and advances it. */
struct iovec shoal_record_take_range(const shoal_log_record *record, shoal_record_cursor *cursor,
                                     size_t size_bytes_max);

bool shoal_record_is_at_end(const shoal_log_record *record, const shoal_record_cursor *cursor);

/* Reassembles records. Initialize it with `{}`. */
typedef struct shoal_record_parser {
    shoal_record_header header;
    size_t header_bytes;
    shoal_log_record *record; /* nullptr until the header is complete. */
    shoal_record_cursor cursor;
} shoal_record_parser;

/* Consumes bytes from the front of `*input` until it is empty or a record is complete. Sets `*out`
 * to that record, which the caller releases, or to nullptr. */
[[nodiscard]] shoal_code shoal_record_parser_consume(shoal_record_parser *parser,
                                                     struct iovec *input, shoal_log_record **out,
                                                     shoal_error *error);

/* Discards an incomplete record. */
void shoal_record_parser_reset(shoal_record_parser *parser);

#endif
