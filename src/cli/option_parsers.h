/* The common option parsers. Each comment gives the type of `field`. */
#ifndef SHOAL_CLI_OPTION_PARSERS_H
#define SHOAL_CLI_OPTION_PARSERS_H

#include "cli/command.h"
#include "launch/util/string_list.h"

/* bool */
shoal_option_parser shoal_option_parse_flag;

/* const char *. Rejects an empty string. */
shoal_option_parser shoal_option_parse_string;

/* shoal_string_list. Appends one string for each occurrence of the option. */
shoal_option_parser shoal_option_parse_list;

/* uint32_t */
shoal_option_parser shoal_option_parse_count;

/* uint64_t, in bytes: "4096", "2G", "1.5 GB", "512MiB". All units are powers of 1,024. */
shoal_option_parser shoal_option_parse_size;

/* uint64_t, in milliseconds: "250ms", "30s", "1h30m", "2 days". A bare number is seconds. */
shoal_option_parser shoal_option_parse_duration;

/* shoal_encryption, or a uint32_t that holds one. */
shoal_option_parser shoal_option_parse_encryption;

/* "HOST", "HOST:PORT" or "PORT", into a char[SHOAL_HOST_PORT_TEXT_BYTES]. */
shoal_option_parser shoal_option_parse_listen;

#endif
