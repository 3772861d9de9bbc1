/* The encoding of deadlines and statuses in gRPC's HTTP/2 headers. */
#ifndef SHOAL_RPC_FRAMING_HEADERS_H
#define SHOAL_RPC_FRAMING_HEADERS_H

#include <stddef.h>
#include <stdint.h>

#include <shoal/error.h>

constexpr size_t SHOAL_TIMEOUT_TEXT_BYTES = 24;

/* Includes the terminating NUL. The reference gRPC clients start to reject trailers at 8 KiB. */
constexpr size_t SHOAL_STATUS_TEXT_BYTES = 7000;

/* Format and parse a grpc-timeout value. Both round up. A malformed value parses as 0. */
void shoal_timeout_format(uint64_t timeout_ms, char text[SHOAL_TIMEOUT_TEXT_BYTES]);
uint64_t shoal_timeout_parse_ms(const char *text);

/* Percent-encodes `message` as a grpc-message value. A message that does not fit is cut at a
 * character boundary, marked as truncated, and logged in full. */
void shoal_status_text_encode(const char *message, char text[SHOAL_STATUS_TEXT_BYTES]);

/* Decodes a grpc-message value in place. An invalid escape sequence is left unchanged. */
void shoal_status_text_decode(char *text);

/* Returns the code for the grpc-status value `number` and the decoded `message`. */
[[nodiscard]] shoal_code shoal_status_parse(const char *number, const char *message);

/* Return the code for a response that has only an HTTP status, and for a server's RST_STREAM. */
[[nodiscard]] shoal_code shoal_status_from_http(int http_status);
[[nodiscard]] shoal_code shoal_status_from_reset(uint32_t http2_error);

#endif
