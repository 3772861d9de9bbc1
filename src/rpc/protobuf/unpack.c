#include "rpc/protobuf/unpack.h"

#include <string.h>

#include "base/error.h"
#include "base/pool.h"
#include "rpc/protobuf/field.h"

/* The memory budget for unpacking is BUDGET_BYTES_MIN, plus the message's size, plus
 * BUDGET_PER_BYTE for each of its bytes. Only small fields expand, so the last term is capped at
 * BUDGET_EXPANSION_BYTES_MAX. */
constexpr size_t BUDGET_BYTES_MIN = 64 * SHOAL_KIB;
constexpr size_t BUDGET_PER_BYTE = 48;
constexpr size_t BUDGET_EXPANSION_BYTES_MAX = SHOAL_GIB;

constexpr size_t BLOCK_BYTES_MIN = 960;
constexpr size_t BLOCK_BYTES_MAX = SHOAL_MIB;

typedef struct shoal_proto_block {
    struct shoal_proto_block *next;
    size_t used_bytes;
    size_t size_bytes;
    alignas(uint64_t) uint8_t bytes[];
} block;

typedef struct allocation_budget {
    shoal_proto_arena *arena;
    size_t remaining_bytes;
    bool exhausted;
    bool out_of_memory;
} allocation_budget;

void shoal_proto_arena_clear(shoal_proto_arena *arena)
{
    while (arena->blocks != nullptr) {
        block *first = arena->blocks;
        arena->blocks = first->next;
        shoal_pool_free_message(first, sizeof *first + first->size_bytes);
    }
}

void *shoal_proto_arena_allocate(shoal_proto_arena *arena, size_t size_bytes)
{
    size_bytes = shoal_round_up(size_bytes, alignof(uint64_t));
    block *last = arena->blocks;
    if (last == nullptr || last->size_bytes - last->used_bytes < size_bytes) {
        size_t preferred_bytes = last == nullptr ? BLOCK_BYTES_MIN : 2 * last->size_bytes;
        size_t block_bytes = shoal_max(size_bytes, shoal_min(preferred_bytes, BLOCK_BYTES_MAX));
        last = shoal_pool_alloc_message(sizeof *last + block_bytes, nullptr);
        if (last == nullptr) {
            return nullptr;
        }
        *last = (block){.next = arena->blocks, .size_bytes = block_bytes};
        arena->blocks = last;
    }
    last->used_bytes += size_bytes;
    return last->bytes + last->used_bytes - size_bytes;
}

static void *allocate_from_budget(void *context, size_t size_bytes)
{
    allocation_budget *budget = context;
    size_bytes = shoal_round_up(size_bytes, alignof(uint64_t));
    if (size_bytes > budget->remaining_bytes) {
        budget->exhausted = true;
        return nullptr;
    }
    void *memory = shoal_proto_arena_allocate(budget->arena, size_bytes);
    budget->out_of_memory |= memory == nullptr;
    budget->remaining_bytes -= size_bytes;
    return memory;
}

/* The arena frees its allocations all at once. */
static void skip_free(void *, void *)
{
}

typedef enum scan_result {
    SCAN_VALID,
    SCAN_MALFORMED,
    SCAN_TOO_DEEP,
} scan_result;

/* Checks the nesting depth before protobuf-c recurses into the message. */
static scan_result scan_message(const ProtobufCMessageDescriptor *type, const uint8_t *cursor,
                                const uint8_t *end, unsigned depth)
{
    if (depth > SHOAL_PROTO_DEPTH_MAX) {
        return SCAN_TOO_DEEP;
    }
    while (cursor < end) {
        shoal_proto_field found;
        if (!shoal_proto_field_read(&cursor, end, &found)) {
            return SCAN_MALFORMED;
        }
        const ProtobufCFieldDescriptor *field =
            found.is_length_delimited ? protobuf_c_message_descriptor_get_field(type, found.number)
                                      : nullptr;
        scan_result result =
            field != nullptr && field->type == PROTOBUF_C_TYPE_MESSAGE
                ? scan_message(field->descriptor, cursor - found.size_bytes, cursor, depth + 1)
                : SCAN_VALID;
        if (result != SCAN_VALID) {
            return result;
        }
    }
    return SCAN_VALID;
}

shoal_code shoal_proto_unpack(const ProtobufCMessageDescriptor *type, const void *data,
                              size_t size_bytes, shoal_proto_arena *arena, void *out,
                              shoal_error *error)
{
    /* Each level takes at least two bytes, so a short message cannot exceed the depth limit. */
    scan_result result = size_bytes < 2 * SHOAL_PROTO_DEPTH_MAX
                             ? SCAN_VALID
                             : scan_message(type, data, (const uint8_t *)data + size_bytes, 1);
    if (result == SCAN_TOO_DEEP) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "a message of type %s is nested more than %u levels deep",
                          type->short_name, SHOAL_PROTO_DEPTH_MAX);
    }

    size_t budget_bytes = BUDGET_BYTES_MIN + size_bytes +
                          shoal_min(size_bytes * BUDGET_PER_BYTE, BUDGET_EXPANSION_BYTES_MAX);
    allocation_budget budget = {.arena = arena, .remaining_bytes = budget_bytes};
    ProtobufCAllocator allocator = {
        .alloc = allocate_from_budget, .free = skip_free, .allocator_data = &budget};
    void *message = result == SCAN_VALID
                        ? protobuf_c_message_unpack(type, &allocator, size_bytes, data)
                        : nullptr;
    if (budget.out_of_memory) {
        return shoal_fail(error, SHOAL_RESOURCE_EXHAUSTED,
                          "no memory to unpack a message of type %s and %zu bytes",
                          type->short_name, size_bytes);
    }
    if (budget.exhausted) {
        return shoal_fail(
            error, SHOAL_RESOURCE_EXHAUSTED,
            "a message of type %s and %zu bytes exceeds the memory budget for unpacking",
            type->short_name, size_bytes);
    }
    if (message == nullptr) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "a message of type %s is malformed",
                          type->short_name);
    }
    memcpy(out, &message, sizeof message);
    return SHOAL_OK;
}
