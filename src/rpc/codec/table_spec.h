/* Validates the definition of an embedding table, for clients and servers. */
#ifndef SHOAL_RPC_CODEC_TABLE_SPEC_H
#define SHOAL_RPC_CODEC_TABLE_SPEC_H

#include <shoal/error.h>

#include "proto/tables.pb-c.h"

constexpr uint32_t SHOAL_TABLE_DIMENSION_MAX = 65536;

/* Exceeds the packed size of any spec or TableState without unknown fields. */
constexpr size_t SHOAL_TABLE_MESSAGE_BYTES_MAX = 128;

/* Fails with SHOAL_INVALID_ARGUMENT, naming the field that is out of range. */
[[nodiscard]] shoal_code shoal_table_spec_check(const Shoal__TableSpec *spec, shoal_error *error);

/* Unpacks and checks a spec. `*out` refers to no other memory. */
[[nodiscard]] shoal_code shoal_table_spec_unpack(const void *data, size_t size_bytes,
                                                 Shoal__TableSpec *out, shoal_error *error);

#endif
