#include "server/commit/record_stream.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/array.h"
#include "base/error.h"

static struct iovec get_segment(const shoal_log_record *record, size_t index)
{
    if (index == 0) {
        return (struct iovec){record->body, record->header.body_bytes};
    }
    shoal_attachment *attachment = &record->attachments[(index - 1) / 2];
    return index % 2 == 1 ? (struct iovec){&attachment->size_bytes, sizeof attachment->size_bytes}
                          : (struct iovec){attachment->data, attachment->size_bytes};
}

struct iovec shoal_record_take_range(const shoal_log_record *record, shoal_record_cursor *cursor,
                                     size_t size_bytes_max)
{
    struct iovec segment = get_segment(record, cursor->segment);
    struct iovec range = {(uint8_t *)segment.iov_base + cursor->offset,
                          shoal_min(segment.iov_len - cursor->offset, size_bytes_max)};
    cursor->offset += range.iov_len;
    if (cursor->offset == segment.iov_len) {
        *cursor = (shoal_record_cursor){.segment = cursor->segment + 1};
    }
    return range;
}

bool shoal_record_is_at_end(const shoal_log_record *record, const shoal_record_cursor *cursor)
{
    return cursor->segment == 1 + 2 * (size_t)record->header.attachment_count;
}

static void move_input(struct iovec *input, struct iovec destination)
{
    memcpy(destination.iov_base, input->iov_base, destination.iov_len);
    input->iov_base = (uint8_t *)input->iov_base + destination.iov_len;
    input->iov_len -= destination.iov_len;
}

static shoal_code begin_record(shoal_record_parser *parser, shoal_error *error)
{
    const shoal_record_header *header = &parser->header;
    if (header->body_bytes < sizeof *header || header->attachment_count > header->body_bytes) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "a log record has a body of %" PRIu64 " bytes and %u attachments",
                          header->body_bytes, header->attachment_count);
    }
    shoal_log_record *record = parser->record = malloc(sizeof *record);
    if (record == nullptr) {
        return shoal_fail_memory(error, "a log record");
    }
    *record = (shoal_log_record){.reference_count = 1, .header = *header};
    record->body = shoal_pool_alloc_message(header->body_bytes, error);
    if (record->body == nullptr) {
        return SHOAL_RESOURCE_EXHAUSTED;
    }
    record->is_received = true;
    shoal_record_finish_body(record);
    parser->cursor = (shoal_record_cursor){};
    shoal_record_take_range(record, &parser->cursor, sizeof *header);
    return SHOAL_OK;
}

/* Allocates the memory of the segment at the cursor, unless it has some. */
static shoal_code prepare_segment(shoal_record_parser *parser, shoal_error *error)
{
    shoal_log_record *record = parser->record;
    if (parser->cursor.segment == 0) {
        return SHOAL_OK;
    }
    size_t index = (parser->cursor.segment - 1) / 2;
    if (!SHOAL_ARRAY_RESERVE(record->attachments, record->attachment_capacity, index + 1)) {
        return shoal_fail_memory(error, "a log record");
    }
    shoal_attachment *attachment = &record->attachments[index];
    if (parser->cursor.segment % 2 == 0 && attachment->buffer == nullptr) {
        SHOAL_TRY(shoal_buffer_new(attachment->size_bytes, &attachment->buffer, error));
        attachment->data = attachment->buffer->data;
    }
    return SHOAL_OK;
}

shoal_code shoal_record_parser_consume(shoal_record_parser *parser, struct iovec *input,
                                       shoal_log_record **out, shoal_error *error)
{
    *out = nullptr;
    if (parser->record == nullptr) {
        size_t size_bytes = shoal_min(sizeof parser->header - parser->header_bytes, input->iov_len);
        move_input(input,
                   (struct iovec){(uint8_t *)&parser->header + parser->header_bytes, size_bytes});
        parser->header_bytes += size_bytes;
        if (parser->header_bytes < sizeof parser->header) {
            return SHOAL_OK;
        }
        SHOAL_TRY(begin_record(parser, error));
    }
    while (!shoal_record_is_at_end(parser->record, &parser->cursor)) {
        if (input->iov_len == 0) {
            return SHOAL_OK;
        }
        SHOAL_TRY(prepare_segment(parser, error));
        move_input(input, shoal_record_take_range(parser->record, &parser->cursor, input->iov_len));
    }
    *out = parser->record;
    *parser = (shoal_record_parser){};
    return SHOAL_OK;
}

void shoal_record_parser_reset(shoal_record_parser *parser)
{
    shoal_record_release(parser->record);
    *parser = (shoal_record_parser){};
}
