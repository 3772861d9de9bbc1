#include "server/executor/channel_cache.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/hash_table.h"

/* At this many channels, adding one evicts the oldest idle channel. */
constexpr size_t CHANNELS_MAX = 4096;

struct shoal_cached_channel {
    UT_hash_handle hh;
    shoal_channel *channel;
    size_t call_count;
    char address[];
};

static void close_entry(shoal_channel_cache *cache, shoal_cached_channel *entry)
{
    /* NOLINTNEXTLINE(*.Malloc): the analyzer does not track uthash's head pointer. */
    HASH_DEL(cache->by_address, entry);
    shoal_channel_close(entry->channel);
    free(entry);
}

static void evict_if_full(shoal_channel_cache *cache)
{
    shoal_cached_channel *entry =
        HASH_COUNT(cache->by_address) >= CHANNELS_MAX ? cache->by_address : nullptr;
    while (entry != nullptr && entry->call_count > 0) {
        entry = entry->hh.next;
    }
    if (entry != nullptr) {
        close_entry(cache, entry);
    }
}

static shoal_code add_entry(shoal_channel_cache *cache, uv_loop_t *loop, const char *address,
                            shoal_cached_channel **out, shoal_error *error)
{
    evict_if_full(cache);
    size_t address_bytes = strlen(address);
    shoal_cached_channel *entry = calloc(1, sizeof *entry + address_bytes + 1);
    if (entry == nullptr) {
        return shoal_fail_memory(error, "a channel");
    }
    memcpy(entry->address, address, address_bytes + 1);
    shoal_code code =
        shoal_channel_new(loop, address, SHOAL_RPC_MESSAGE_BYTES_MAX, &entry->channel, error);
    if (code != SHOAL_OK) {
        goto free_entry;
    }
    HASH_ADD_KEYPTR(hh, cache->by_address, entry->address, address_bytes, entry);
    if (HASH_ADD_FAILED(entry)) {
        code = shoal_fail_memory(error, "a channel");
        goto close_channel;
    }
    *out = entry;
    return SHOAL_OK;

close_channel:
    shoal_channel_close(entry->channel);
free_entry:
    free(entry);
    return code;
}

shoal_code shoal_channel_cache_send_request(shoal_channel_cache *cache, uv_loop_t *loop,
                                            const char *address, const shoal_call_options *options,
                                            const ProtobufCMessage *request,
                                            shoal_cached_channel **entry, shoal_call **call,
                                            shoal_error *error)
{
    shoal_cached_channel *found;
    HASH_FIND_STR(cache->by_address, address, found);
    if (found == nullptr) {
        SHOAL_TRY(add_entry(cache, loop, address, &found, error));
    }
    SHOAL_TRY(shoal_channel_send_request(found->channel, options, request, call, error));
    found->call_count++;
    *entry = found;
    return SHOAL_OK;
}

void shoal_cached_channel_release(shoal_cached_channel *entry)
{
    entry->call_count--;
}

void shoal_channel_cache_close(shoal_channel_cache *cache)
{
    shoal_cached_channel *entry, *next;
    HASH_ITER(hh, cache->by_address, entry, next)
    {
        close_entry(cache, entry);
    }
}
