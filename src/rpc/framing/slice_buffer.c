#include "rpc/framing/slice_buffer.h"

#include <string.h>

#include "base/macros.h"
#include "base/pool.h"

/* Up to this size, a copy costs less than a node and its iovec. */
constexpr size_t COPY_BYTES_MAX = 1024;

/* The minimum keeps a node within the sizes that malloc() caches for each thread. */
constexpr size_t NODE_BYTES_MIN = 960;
constexpr size_t NODE_BYTES_MAX = 64 * SHOAL_KIB;

/* One slice: bytes in `storage`, borrowed bytes, or a prefix of another node. */
typedef struct shoal_slice_node {
    struct shoal_slice_node *next;
    const uint8_t *data;
    size_t size_bytes;
    size_t storage_bytes;
    size_t free_bytes;      /* Unused bytes at the end of `storage`. */
    size_t reference_count; /* Its buffer, and each node split from it. */
    shoal_release_callback release;
    uint8_t storage[];
} slice_node;

static void release_node(void *context)
{
    slice_node *node = context;
    if (--node->reference_count == 0) {
        shoal_release_run(node->release);
        shoal_pool_free_message(node, sizeof *node + node->storage_bytes);
    }
}

static void push_node(shoal_slice_buffer *buffer, slice_node *node)
{
    node->next = nullptr;
    *(buffer->tail != nullptr ? &buffer->tail->next : &buffer->head) = node;
    buffer->tail = node;
    buffer->size_bytes += node->size_bytes;
}

static slice_node *pop_node(shoal_slice_buffer *buffer)
{
    slice_node *node = buffer->head;
    buffer->head = node->next;
    if (buffer->head == nullptr) {
        buffer->tail = nullptr;
    }
    buffer->size_bytes -= node->size_bytes;
    return node;
}

/* Returns an empty node, or nullptr if the allocation fails. */
static slice_node *allocate_node(size_t storage_bytes)
{
    slice_node *node = shoal_pool_alloc_message(sizeof *node + storage_bytes, nullptr);
    if (node != nullptr) {
        *node = (slice_node){.data = node->storage,
                             .storage_bytes = storage_bytes,
                             .free_bytes = storage_bytes,
                             .reference_count = 1};
    }
    return node;
}

uint8_t *shoal_slice_buffer_extend(shoal_slice_buffer *buffer, size_t size_bytes)
{
    slice_node *tail = buffer->tail;
    if (tail == nullptr || tail->free_bytes < size_bytes) {
        /* Nodes grow geometrically over consecutive copied bytes. A header between two borrowed
         * slices gets a minimal node. */
        size_t preferred_bytes =
            tail == nullptr || tail->release.run != nullptr ? 0 : 4 * tail->size_bytes;
        size_t free_bytes = shoal_min(shoal_max(preferred_bytes, NODE_BYTES_MIN), NODE_BYTES_MAX);
        tail = allocate_node(shoal_max(free_bytes, size_bytes));
        if (tail == nullptr && size_bytes < free_bytes) {
            tail = allocate_node(size_bytes);
        }
        if (tail == nullptr) {
            return nullptr;
        }
        push_node(buffer, tail);
    }

    uint8_t *space = tail->storage + (tail->data - tail->storage) + tail->size_bytes;
    tail->size_bytes += size_bytes;
    tail->free_bytes -= size_bytes;
    buffer->size_bytes += size_bytes;
    return space;
}

bool shoal_slice_buffer_write(shoal_slice_buffer *buffer, const void *data, size_t size_bytes)
{
    if (size_bytes == 0) {
        return true;
    }
    uint8_t *space = shoal_slice_buffer_extend(buffer, size_bytes);
    if (space == nullptr) {
        return false;
    }
    memcpy(space, data, size_bytes);
    return true;
}

bool shoal_slice_buffer_append(shoal_slice_buffer *buffer, const shoal_byte_slice *slice)
{
    if (slice->release.run == nullptr || slice->size_bytes <= COPY_BYTES_MAX) {
        bool written = shoal_slice_buffer_write(buffer, slice->data, slice->size_bytes);
        shoal_release_run(slice->release);
        return written;
    }

    slice_node *node = shoal_pool_alloc_message(sizeof *node, nullptr);
    if (node == nullptr) {
        shoal_release_run(slice->release);
        return false;
    }
    *node = (slice_node){.data = slice->data,
                         .size_bytes = slice->size_bytes,
                         .reference_count = 1,
                         .release = slice->release};
    push_node(buffer, node);
    return true;
}

bool shoal_slice_buffer_move(shoal_slice_buffer *target, shoal_slice_buffer *source,
                             size_t size_bytes)
{
    while (size_bytes > 0) {
        slice_node *node = source->head;
        size_t moved_bytes = shoal_min(size_bytes, node->size_bytes);
        size_bytes -= moved_bytes;
        if (moved_bytes == node->size_bytes && moved_bytes > COPY_BYTES_MAX) {
            push_node(target, pop_node(source));
            continue;
        }

        node->reference_count++;
        if (!shoal_slice_buffer_append(
                target, &(shoal_byte_slice){node->data, moved_bytes, {release_node, node}})) {
            return false;
        }
        shoal_slice_buffer_consume(source, moved_bytes);
    }
    return true;
}

bool shoal_slice_buffer_copy(shoal_slice_buffer *target, const shoal_slice_buffer *source,
                             size_t size_bytes)
{
    for (const slice_node *node = source->head; size_bytes > 0; node = node->next) {
        size_t copied_bytes = shoal_min(size_bytes, node->size_bytes);
        if (!shoal_slice_buffer_write(target, node->data, copied_bytes)) {
            return false;
        }
        size_bytes -= copied_bytes;
    }
    return true;
}

size_t shoal_slice_buffer_peek(const shoal_slice_buffer *buffer, struct iovec *iovecs,
                               size_t iovec_count_max)
{
    size_t count = 0;
    for (const slice_node *node = buffer->head; node != nullptr && count < iovec_count_max;
         node = node->next) {
        iovecs[count++] = (struct iovec){(void *)node->data, node->size_bytes};
    }
    return count;
}

void shoal_slice_buffer_consume(shoal_slice_buffer *buffer, size_t size_bytes)
{
    while (buffer->head != nullptr && buffer->head->size_bytes <= size_bytes) {
        size_bytes -= buffer->head->size_bytes;
        release_node(pop_node(buffer));
    }
    if (buffer->head != nullptr) {
        buffer->head->data += size_bytes;
        buffer->head->size_bytes -= size_bytes;
        buffer->size_bytes -= size_bytes;
    }
}

void shoal_slice_buffer_clear(shoal_slice_buffer *buffer)
{
    shoal_slice_buffer_consume(buffer, buffer->size_bytes);
}
