/* Builds one EnqueueRequest for one shard from a sequence of ops. All functions require the
 * client's mutex. fanout.h creates and sends batches.
 *
 * Errors are sticky: the first is stored in `code`, and later functions do nothing and return
 * nullptr. The caller checks only the function that sends the batch. */
#ifndef SHOAL_CLIENT_BATCH_H
#define SHOAL_CLIENT_BATCH_H

#include "client/client.h"

/* The longest request, a sparse Adam step on TensorFlow's server, has 58 items. */
constexpr size_t SHOAL_BATCH_ITEMS_MAX = 64;

/* Leaves 1 MiB of the message size limit for everything other than tensor data. */
constexpr size_t SHOAL_BATCH_TENSOR_BYTES_MAX = SHOAL_RPC_MESSAGE_BYTES_MAX + 1 - SHOAL_MIB;

/* An input of an op: an inline tensor, or a handle to a tensor on the server. */
typedef Shoal__Tf__Operation__Input shoal_batch_value;

typedef struct shoal_batch {
    shoal_client_shard *shard;
    shoal_code code;
    shoal_error *error; /* Points to `error_storage`. */
    shoal_reply reply;
    bool awaits_reply;
    shoal_outgoing_message outgoing;
    size_t copied_bytes;   /* Tensor data that is copied into the message. */
    size_t tensor_bytes;   /* All tensor data, copied or borrowed. */
    size_t borrowed_count; /* Buffers of the caller that the transport has not yet released. */
    size_t item_count;
    size_t output_count;

    /* The fields from here on are not zeroed by shoal_batch_init(). */
    shoal_error error_storage;
    Shoal__Tf__QueueItem *items[SHOAL_BATCH_ITEMS_MAX];
    const Shoal__Tf__RemoteTensorHandle
        *outputs[SHOAL_BATCH_ITEMS_MAX]; /* To release at the end. */
} shoal_batch;

/* An op. Its names, strings and tensors are borrowed until the batch ends. */
typedef struct shoal_batch_op {
    const char *name;
    shoal_batch_value *const *inputs;
    size_t input_count;
    const shoal_attribute *attributes;
    size_t attribute_count;
} shoal_batch_op;

/* SHOAL_INPUTS and SHOAL_ATTRIBUTES expand to two arguments: an array and its length. */
#define SHOAL_LIST(type, ...) (type[]){__VA_ARGS__}, SHOAL_COUNT_OF(((type[]){__VA_ARGS__}))
#define SHOAL_INPUTS(...) SHOAL_LIST(shoal_batch_value *, __VA_ARGS__)
#define SHOAL_ATTRIBUTES(...) SHOAL_LIST(shoal_attribute, __VA_ARGS__)
#define SHOAL_TYPE(key, dtype)                                                \
    {                                                                         \
        .name = (key), .kind = SHOAL_ATTRIBUTE_TYPE, .values = &(shoal_dtype) \
        {                                                                     \
            dtype                                                             \
        }                                                                     \
    }
#define SHOAL_FLAG(key, value)                                         \
    {                                                                  \
        .name = (key), .kind = SHOAL_ATTRIBUTE_BOOL, .values = &(bool) \
        {                                                              \
            value                                                      \
        }                                                              \
    }

/* A pointer to an op that has inputs and no attributes. */
#define SHOAL_OP(name, ...) (&(shoal_batch_op){name, SHOAL_INPUTS(__VA_ARGS__), nullptr, 0})

void shoal_batch_init(shoal_batch *batch, shoal_client_shard *shard);

/* Returns an input with the elements of `array`, which are borrowed until the batch ends. `shape`
 * overrides the array's shape, unless it is nullptr. */
shoal_batch_value *shoal_batch_add_array(shoal_batch *batch, const shoal_array *array,
                                         const shoal_shape *shape);

/* Returns `ids` as an int64 vector input. They are borrowed until the batch ends. */
shoal_batch_value *shoal_batch_add_ids(shoal_batch *batch, const int64_t *ids, size_t id_count);

/* Returns a scalar string input, which borrows `data` until the batch ends. */
shoal_batch_value *shoal_batch_add_string(shoal_batch *batch, const void *data, size_t size_bytes);

/* Returns an input whose elements all equal `value`; only one element is sent. Unless `value` is 0,
 * `dtype` must be float32, float64 or int64. */
shoal_batch_value *shoal_batch_add_constant(shoal_batch *batch, shoal_dtype dtype,
                                            const shoal_shape *shape, double value);

/* Returns an int64 scalar input. `value` must be at most 2^53 in magnitude. */
static inline shoal_batch_value *shoal_batch_add_integer(shoal_batch *batch, int64_t value)
{
    return shoal_batch_add_constant(batch, SHOAL_INT64, SHOAL_SCALAR, (double)value);
}

/* Returns the resource handle of `part`, creating it if the current context has none. */
shoal_batch_value *shoal_batch_get_handle(shoal_batch *batch, shoal_remote_part *part);

/* Adds an op whose outputs are returned in the reply. */
void shoal_batch_run(shoal_batch *batch, const shoal_batch_op *op);

/* Adds an op whose outputs stay on the server until the request ends, and returns the first. For an
 * op with more outputs, call shoal_batch_get_next_output() immediately, once for each. */
shoal_batch_value *shoal_batch_compute(shoal_batch *batch, const shoal_batch_op *op);
shoal_batch_value *shoal_batch_get_next_output(shoal_batch *batch);

/* Adds an item that frees output `index` of op `op_id` on the server. */
void shoal_batch_release_output(shoal_batch *batch, int64_t op_id, int32_t index);

/* Adds an op whose output stays on the server until the context ends, and returns its id. */
int64_t shoal_batch_store(shoal_batch *batch, const shoal_batch_op *op);

/* Returns an input for the output of an op that an earlier batch has stored. */
shoal_batch_value *shoal_batch_get_stored(shoal_batch *batch, int64_t op_id);

/* Makes the reply's only output, of `dtype`, go to `data`. */
void shoal_batch_set_destination(shoal_batch *batch, shoal_dtype dtype, void *data,
                                 size_t size_bytes);

/* Adds the final items, and checks the size of the request. */
void shoal_batch_finish(shoal_batch *batch);

typedef enum shoal_batch_mode {
    SHOAL_BATCH_DISCARD,
    SHOAL_BATCH_UPDATE, /* A failure on the server is reported by a later call. */
    SHOAL_BATCH_CALL,
    SHOAL_BATCH_UNARY_CALL,
} shoal_batch_mode;

/* Ends a finished batch: sends its request, and frees it. */
void shoal_batch_send(shoal_batch *batch, shoal_batch_mode mode);

/* Whether a batch that has ended borrows no buffer, and has received any reply that it expects. */
static inline bool shoal_batch_is_complete(const shoal_batch *batch)
{
    return batch->borrowed_count == 0 && (!batch->awaits_reply || batch->reply.done);
}

/* Allocate parts of the request, which are freed when the batch ends. They return nullptr if the
 * batch has failed. */
void *shoal_batch_allocate(shoal_batch *batch, size_t count, size_t element_bytes);
Shoal__Tf__TensorShapeProto *shoal_batch_encode_shape(shoal_batch *batch, const shoal_shape *shape);

#endif
