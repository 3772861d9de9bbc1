/* The snapshots that row_store.h declares. */
#include <stdlib.h>

#include "server/tables/row_store.h"

typedef struct queued_block {
    struct queued_block *next;
    shoal_buffer *buffer;
    shoal_row_block rows;
} queued_block;

struct shoal_row_snapshot {
    shoal_row_snapshot *next;
    shoal_row_store *store;
    shoal_row_format format;
    size_t block_length;
    uint32_t row_count; /* Of the store when the snapshot began. */
    uint32_t copied_count;
    uint32_t cursor;    /* All earlier rows have been copied. */
    queued_block *head; /* Blocks that have not been taken. Only `tail` may have room. */
    queued_block *tail;
    queued_block *taken;
    shoal_error failure;
    uint64_t is_copied[]; /* A bit for each row. */
};

shoal_code shoal_row_snapshot_begin(shoal_row_store *store, const shoal_row_format *format,
                                    size_t block_length, shoal_row_snapshot **out,
                                    shoal_error *error)
{
    shoal_row_snapshot *snapshot =
        calloc(1, sizeof *snapshot + shoal_divide_up(store->row_count, 64) * sizeof(uint64_t));
    if (snapshot == nullptr) {
        return shoal_fail_memory(error, "a snapshot");
    }
    snapshot->next = store->snapshots;
    snapshot->store = store;
    snapshot->format = *format;
    snapshot->block_length = block_length;
    snapshot->row_count = store->row_count;
    *out = store->snapshots = snapshot;
    return SHOAL_OK;
}

static shoal_code append_block(shoal_row_snapshot *snapshot, shoal_error *error)
{
    size_t length = shoal_min(snapshot->block_length, snapshot->row_count - snapshot->copied_count);
    shoal_buffer *buffer;
    SHOAL_TRY(
        shoal_buffer_new(length * shoal_row_format_get_bytes(&snapshot->format), &buffer, error));
    queued_block *block = malloc(sizeof *block);
    if (block == nullptr) {
        shoal_buffer_release(buffer);
        return shoal_fail_memory(error, "a snapshot");
    }
    *block = (queued_block){.buffer = buffer,
                            .rows = shoal_row_block_wrap(&snapshot->format, buffer->data, length)};
    *(snapshot->head != nullptr ? &snapshot->tail->next : &snapshot->head) = block;
    snapshot->tail = block;
    return SHOAL_OK;
}

/* A failure fails the snapshot, and not the write that needed the copy. */
static void copy_row(shoal_row_snapshot *snapshot, uint32_t row)
{
    uint64_t bit = UINT64_C(1) << row % 64;
    if (row >= snapshot->row_count || (snapshot->is_copied[row / 64] & bit) != 0 ||
        snapshot->failure.code != SHOAL_OK) {
        return;
    }
    bool has_room =
        snapshot->head != nullptr && snapshot->tail->rows.row_count < snapshot->block_length;
    if (has_room || append_block(snapshot, &snapshot->failure) == SHOAL_OK) {
        shoal_row_store_export(snapshot->store, row, &snapshot->tail->rows);
        snapshot->is_copied[row / 64] |= bit;
        snapshot->copied_count++;
    }
}

void shoal_row_snapshot_preserve(shoal_row_snapshot *snapshot, uint32_t row)
{
    for (; snapshot != nullptr; snapshot = snapshot->next) {
        copy_row(snapshot, row);
    }
}

static bool is_block_complete(const shoal_row_snapshot *snapshot)
{
    return snapshot->copied_count == snapshot->row_count || snapshot->failure.code != SHOAL_OK ||
           (snapshot->head != nullptr && snapshot->head->rows.row_count == snapshot->block_length);
}

bool shoal_row_snapshot_advance(shoal_row_snapshot *snapshot, size_t row_count_max)
{
    for (size_t i = 0; i < row_count_max && !is_block_complete(snapshot); i++) {
        copy_row(snapshot, snapshot->cursor++);
    }
    return is_block_complete(snapshot);
}

/* Frees the block that was taken last, and takes the next, if there is one. */
static void pop_block(shoal_row_snapshot *snapshot)
{
    if (snapshot->taken != nullptr) {
        shoal_buffer_release(snapshot->taken->buffer);
        free(snapshot->taken);
    }
    snapshot->taken = snapshot->head;
    if (snapshot->head != nullptr) {
        snapshot->head = snapshot->head->next;
    }
}

shoal_code shoal_row_snapshot_take(shoal_row_snapshot *snapshot, shoal_row_block *out,
                                   shoal_error *error)
{
    if (snapshot->failure.code != SHOAL_OK) {
        return shoal_error_copy(error, &snapshot->failure);
    }
    pop_block(snapshot);
    *out = snapshot->taken != nullptr ? snapshot->taken->rows
                                      : (shoal_row_block){.format = snapshot->format};
    return SHOAL_OK;
}

void shoal_row_snapshot_end(shoal_row_snapshot *snapshot)
{
    if (snapshot == nullptr) {
        return;
    }
    shoal_row_snapshot **link = &snapshot->store->snapshots;
    while (*link != snapshot) {
        link = &(*link)->next;
    }
    *link = snapshot->next;
    do {
        pop_block(snapshot);
    } while (snapshot->taken != nullptr);
    free(snapshot);
}
