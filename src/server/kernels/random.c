/* Random number ops. They differ in the source of their Philox stream: key and counter inputs, a
 * seed input, or seed attributes plus the number of blocks that the kernel has already consumed. */
#include <stdlib.h>

#include "base/secret.h"
#include "server/kernels/distributions.h"
#include "server/kernels/kernel_util.h"
#include "server/kernels/random_positions.h"
#include "server/kernels/seeded_ops.h"

/* TensorFlow's algorithm IDs. */
constexpr int32_t ALGORITHM_PHILOX = 1;
constexpr int32_t ALGORITHM_AUTO_SELECT = 3;

/* The Philox key with which TensorFlow derives a key and a counter from a seed. */
constexpr uint64_t SCRAMBLING_KEY = 0x02461e293ec8f720;

#define BITS_TYPES (SHOAL_TYPES_INDEX | SHOAL_TYPE(UINT32) | SHOAL_TYPE(UINT64))

/* Applies the op's default dtype. */
static shoal_code prepare_stateless(shoal_kernel *kernel, const shoal_kernel_node *, shoal_error *)
{
    if (kernel->attributes.dtype == 0) {
        int distribution = kernel->def->variant;
        kernel->attributes.dtype = distribution == SHOAL_RANDOM_BITS       ? SHOAL_UINT64
                                   : distribution == SHOAL_UNIFORM_INTEGER ? SHOAL_INT32
                                                                           : SHOAL_FLOAT32;
    }
    return SHOAL_OK;
}

typedef struct generator {
    shoal_philox stream;
    atomic_uint_fast64_t *used_blocks; /* `own_used_blocks`, or shared with other kernels. */
    atomic_uint_fast64_t own_used_blocks;
} generator;

static shoal_code prepare_stateful(shoal_kernel *kernel, const shoal_kernel_node *node,
                                   shoal_error *error)
{
    generator *self = kernel->state = calloc(1, sizeof *self);
    if (self == nullptr) {
        return shoal_fail_memory(error, "a generator");
    }
    int64_t seeds[] = {kernel->attributes.seed, kernel->attributes.seed2};
    bool is_seeded = seeds[0] != 0 || seeds[1] != 0;
    if (is_seeded) {
        SHOAL_TRY(shoal_seeded_ops_claim(kernel->env->seeded_ops, node, error));
    } else {
        shoal_random_bytes(seeds, sizeof seeds);
    }
    self->stream = (shoal_philox){(uint64_t)seeds[0], {0, (uint64_t)seeds[1]}};
    self->used_blocks = &self->own_used_blocks;
    SHOAL_TRY(prepare_stateless(kernel, node, error));
    shoal_random_positions *positions = kernel->env->random_positions;
    if (is_seeded && !node->is_in_function && positions != nullptr) {
        return shoal_random_positions_find(positions, kernel, node->name, &self->used_blocks,
                                           error);
    }
    return SHOAL_OK;
}

static shoal_code read_bounds(const shoal_kernel_call *call, shoal_sampler *sampler)
{
    shoal_tensor *const *bounds = call->inputs + call->input_count - 2;
    SHOAL_TRY(shoal_require_scalar(call, bounds[0], "minval"));
    SHOAL_TRY(shoal_require_scalar(call, bounds[1], "maxval"));
    int64_t minimum = shoal_tensor_get_index(bounds[0], 0);
    int64_t end = shoal_tensor_get_index(bounds[1], 0);
    SHOAL_REQUIRE(call, minimum < end || sampler->out->count == 0,
                  "minval must be less than maxval, but they are %" PRId64 " and %" PRId64, minimum,
                  end);
    sampler->minimum = (uint64_t)minimum;
    sampler->range = (uint64_t)end - (uint64_t)minimum;
    return SHOAL_OK;
}

static shoal_code allocate_output(shoal_kernel_call *call)
{
    shoal_shape shape;
    SHOAL_TRY(shoal_read_index_vector(call, call->inputs[0], "the shape", &shape));
    return shoal_output_new(call, call->attributes->dtype, &shape);
}

static shoal_code fill_output(shoal_kernel_call *call, shoal_philox stream)
{
    shoal_sampler sampler = {
        .out = call->outputs[0], .distribution = call->variant, .stream = stream};
    if (sampler.distribution == SHOAL_UNIFORM_INTEGER) {
        SHOAL_TRY(read_bounds(call, &sampler));
    }
    shoal_sampler_fill(&sampler);
    return SHOAL_OK;
}

static shoal_code run_stateful(shoal_kernel_call *call)
{
    generator *self = call->kernel->state;
    SHOAL_TRY(allocate_output(call));
    uint64_t block_offset =
        atomic_fetch_add(self->used_blocks, call->outputs[0]->count * SHOAL_RESERVED_WORDS);
    return fill_output(call, shoal_philox_skip(self->stream, block_offset));
}

static shoal_code scramble_seeds(const shoal_kernel_call *call, const shoal_tensor *seeds,
                                 shoal_philox *stream)
{
    SHOAL_TRY(shoal_require_shape(call, &seeds->shape, SHOAL_VECTOR(2), "the seed"));
    shoal_philox scrambler = {
        SCRAMBLING_KEY,
        {(uint64_t)shoal_tensor_get_index(seeds, 0), (uint64_t)shoal_tensor_get_index(seeds, 1)}};
    uint32_t words[SHOAL_PHILOX_BLOCK_WORDS];
    SHOAL_ISA_SELECT(shoal_philox_loops)->generate(words, scrambler, 1, 1);
    *stream = (shoal_philox){(uint64_t)words[1] << 32 | words[0],
                             {0, (uint64_t)words[3] << 32 | words[2]}};
    return SHOAL_OK;
}

static shoal_code run_seeded(shoal_kernel_call *call)
{
    shoal_philox stream;
    SHOAL_TRY(scramble_seeds(call, call->inputs[1], &stream));
    SHOAL_TRY(allocate_output(call));
    return fill_output(call, stream);
}

static shoal_code check_algorithm(const shoal_kernel_call *call, const shoal_tensor *algorithm)
{
    SHOAL_TRY(shoal_require_scalar(call, algorithm, "the algorithm"));
    int64_t number = shoal_tensor_get_index(algorithm, 0);
    SHOAL_REQUIRE(call, number == ALGORITHM_PHILOX || number == ALGORITHM_AUTO_SELECT,
                  "Unsupported algorithm id: %" PRId64, number);
    return SHOAL_OK;
}

static shoal_code run_keyed(shoal_kernel_call *call)
{
    const shoal_tensor *key = call->inputs[1];
    const shoal_tensor *counter = call->inputs[2];
    SHOAL_TRY(check_algorithm(call, call->inputs[3]));
    SHOAL_TRY(shoal_require_shape(call, &key->shape, SHOAL_VECTOR(1), "the key"));
    SHOAL_REQUIRE(call,
                  key->dtype == SHOAL_UINT64 && counter->dtype == SHOAL_UINT64 &&
                      counter->shape.rank == 1 && counter->count >= 2,
                  "the key must have type uint64, and the counter must be a uint64 vector of at "
                  "least 2 elements");
    shoal_philox stream;
    memcpy(&stream.key, key->data, sizeof stream.key);
    memcpy(stream.counter, counter->data, sizeof stream.counter);
    SHOAL_TRY(allocate_output(call));
    return fill_output(call, stream);
}

static shoal_code copy_to_output(shoal_kernel_call *call, size_t output_index, shoal_dtype dtype,
                                 const shoal_shape *shape, const void *words)
{
    SHOAL_TRY(shoal_tensor_new(dtype, shape, &call->outputs[output_index], call->error));
    memcpy(call->outputs[output_index]->data, words,
           shoal_tensor_bytes(call->outputs[output_index]));
    return SHOAL_OK;
}

/* Outputs the key and the counter if the op has a seed input, and then the algorithm ID if it has a
 * further output. */
static shoal_code run_get_stream(shoal_kernel_call *call)
{
    size_t output_index = 0;
    if (call->input_count == 1) {
        shoal_philox stream;
        SHOAL_TRY(scramble_seeds(call, call->inputs[0], &stream));
        SHOAL_TRY(copy_to_output(call, output_index++, SHOAL_UINT64, SHOAL_VECTOR(1), &stream.key));
        SHOAL_TRY(
            copy_to_output(call, output_index++, SHOAL_UINT64, SHOAL_VECTOR(2), stream.counter));
    }
    if (output_index < call->kernel->output_count) {
        return copy_to_output(call, output_index, SHOAL_INT32, SHOAL_SCALAR,
                              &(int32_t){ALGORITHM_PHILOX});
    }
    return SHOAL_OK;
}

/* The state variable of a tf.random.Generator holds a 128-bit counter, followed by a 64-bit key.
 * Further elements are ignored. */
static shoal_code read_and_skip(shoal_kernel_call *call, shoal_variable *variable)
{
    SHOAL_REQUIRE(call, variable->value->shape.rank == 1 && variable->value->count >= 3,
                  "the state must be a vector of at least 3 elements, but has shape %s",
                  SHOAL_SHAPE_STRING(variable->value));
    SHOAL_TRY(copy_to_output(call, 0, SHOAL_INT64, SHOAL_VECTOR(3), variable->value->data));
    SHOAL_TRY(shoal_variable_make_writable(variable, call->error));
    shoal_philox stream = {};
    memcpy(stream.counter, variable->value->data, sizeof stream.counter);
    uint64_t count = *(const element_UINT64 *)call->inputs[2]->data;
    stream = shoal_philox_skip(stream, count * SHOAL_RESERVED_WORDS);
    memcpy(variable->value->data, stream.counter, sizeof stream.counter);
    return SHOAL_OK;
}

static shoal_code run_read_and_skip(shoal_kernel_call *call)
{
    SHOAL_TRY(check_algorithm(call, call->inputs[1]));
    SHOAL_TRY(shoal_require_scalar(call, call->inputs[2], "delta"));
    return shoal_update_variable(call, SHOAL_INT64, read_and_skip);
}

static size_t estimate_cost(const shoal_kernel *kernel, shoal_tensor *const *inputs)
{
    return shoal_cost_scale(shoal_estimate_first_shape_cost(kernel, inputs), 8);
}

#define STATEFUL(op, inputs, types, distribution)                                      \
    SHOAL_KERNEL(op, inputs, "output", types, run_stateful, .variant = (distribution), \
                 .prepare = prepare_stateful, .release = free, .cost = estimate_cost)
#define STATELESS(op, inputs, types, distribution, run)                       \
    SHOAL_KERNEL(op, inputs, "output", types, run, .variant = (distribution), \
                 .prepare = prepare_stateless, .cost = estimate_cost)
#define SEEDED_AND_KEYED(name, bounds, types, distribution)                    \
    STATELESS("Stateless" name, "ii" bounds, types, distribution, run_seeded), \
        STATELESS("Stateless" name "V2", "i..i" bounds, types, distribution, run_keyed)

static const shoal_kernel_def defs[] = {
    STATEFUL("RandomUniform", "i", SHOAL_TYPES_FLOAT, SHOAL_UNIFORM),
    STATEFUL("RandomStandardNormal", "i", SHOAL_TYPES_FLOAT, SHOAL_NORMAL),
    STATEFUL("TruncatedNormal", "i", SHOAL_TYPES_FLOAT, SHOAL_TRUNCATED_NORMAL),
    STATEFUL("RandomUniformInt", "iTT", SHOAL_TYPES_INDEX, SHOAL_UNIFORM_INTEGER),
    SEEDED_AND_KEYED("RandomUniform", "", SHOAL_TYPES_FLOAT, SHOAL_UNIFORM),
    SEEDED_AND_KEYED("RandomNormal", "", SHOAL_TYPES_FLOAT, SHOAL_NORMAL),
    SEEDED_AND_KEYED("TruncatedNormal", "", SHOAL_TYPES_FLOAT, SHOAL_TRUNCATED_NORMAL),
    SEEDED_AND_KEYED("RandomUniformInt", "TT", SHOAL_TYPES_INDEX, SHOAL_UNIFORM_INTEGER),
    SEEDED_AND_KEYED("RandomUniformFullInt", "", BITS_TYPES, SHOAL_RANDOM_BITS),
    SHOAL_KERNEL("StatelessRandomGetKeyCounter", "i", "key counter", 0, run_get_stream),
    SHOAL_KERNEL("StatelessRandomGetKeyCounterAlg", "i", "key counter alg", 0, run_get_stream),
    SHOAL_KERNEL("StatelessRandomGetAlg", "", "alg", 0, run_get_stream),
    SHOAL_KERNEL("RngReadAndSkip", "viT", "value", SHOAL_TYPE(UINT64), run_read_and_skip),
};

SHOAL_KERNEL_FAMILY(shoal_random_kernels, "Random numbers", defs);
