/* Runs native kernels for the differential test and the benchmark.
 *
 *     run_kernels --list    prints each kernel's family, op, outputs and types, separated by tabs
 *     run_kernels [ISA]     serves requests on stdin, using at most that instruction set (0, 1, 2)
 *
 * A message is an 8-byte length followed by a protobuf. A request is a GraphDef whose nodes run in
 * order. A node's inputs have the form "NODE_INDEX:OUTPUT_NAME:INDEX"; the prefix '!' passes an
 * exclusively owned, misaligned copy. The attribute "_runs" sets the node's run count.
 *
 * The reply is one AttrValue.ListValue for each node, with its outputs, its error message, and the
 * integers (code, minimum wall nanoseconds, mean CPU nanoseconds excluding the first run). Replies
 * are sent after all nodes have run, so the client can detect an overwritten output. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "base/clock.h"
#include "rpc/codec/tensor_codec.h"
#include "rpc/protobuf/unpack.h"
#include "server/kernels/kernel_util.h"
#include "simd/isa.h"

typedef struct node_result {
    shoal_kernel *kernel;
    shoal_tensor **outputs;
    shoal_error error;
    uint64_t wall_ns;
    uint64_t cpu_ns;
} node_result;

static shoal_error fatal_error;

static void require(bool condition, const char *action)
{
    if (!condition) {
        fprintf(stderr, "run_kernels: cannot %s. %s\n", action, fatal_error.message);
        exit(1);
    }
}

static void *allocate_array(size_t count, size_t size_bytes)
{
    void *memory = calloc(count + 1, size_bytes);
    require(memory != nullptr, "allocate");
    return memory;
}

static uint64_t get_cpu_time_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

static shoal_tensor *copy_misaligned(const shoal_tensor *source)
{
    shoal_tensor *copy;
    if (shoal_dtype_is_object(source->dtype)) {
        require(shoal_tensor_copy(source, &copy, &fatal_error) == SHOAL_OK, "copy");
        return copy;
    }
    size_t size_bytes = shoal_tensor_bytes(source);
    shoal_buffer *buffer;
    require(shoal_buffer_new(size_bytes + 1, &buffer, &fatal_error) == SHOAL_OK, "copy");
    memcpy(buffer->data + 1, source->data, size_bytes);
    require(shoal_tensor_wrap(source->dtype, &source->shape, buffer, buffer->data + 1, size_bytes,
                              &copy, &fatal_error) == SHOAL_OK,
            "copy");
    shoal_buffer_release(buffer);
    return copy;
}

static shoal_tensor *fetch_input(const node_result *results, const char *text)
{
    char *name;
    const node_result *source = &results[strtoul(text + (*text == '!'), &name, 10)];
    size_t name_bytes = strcspn(++name, ":");
    size_t position = 0;
    require(source->error.code == SHOAL_OK &&
                shoal_kernel_find_output(source->kernel, name, name_bytes,
                                         strtoul(name + name_bytes + 1, nullptr, 10), &position),
            "find an input");
    shoal_tensor *tensor = source->outputs[position];
    return *text == '!' ? copy_misaligned(tensor) : shoal_tensor_retain(tensor);
}

static void release_outputs(node_result *self)
{
    for (size_t i = 0; self->kernel != nullptr && i < self->kernel->output_count; i++) {
        shoal_tensor_release(self->outputs[i]);
    }
}

static void run_node(const shoal_kernel_env *env, const Shoal__Tf__NodeDef *def,
                     const node_result *results, node_result *self)
{
    shoal_kernel_node node = {def->op, def->name, def->attr, def->n_attr, def->n_input, false};
    if (shoal_kernel_new(env, &node, &self->kernel, &self->error) != SHOAL_OK) {
        return;
    }
    self->outputs = allocate_array(self->kernel->output_count, sizeof *self->outputs);
    self->wall_ns = INT64_MAX;
    shoal_tensor **inputs = allocate_array(def->n_input, sizeof *inputs);
    const Shoal__Tf__AttrValue *runs = SHOAL_ATTRIBUTE(&node, "_runs", I);
    int64_t run_count = runs != nullptr ? runs->i : 1;
    for (int64_t run = 0; run < run_count; run++) {
        release_outputs(self);
        for (size_t i = 0; i < def->n_input; i++) {
            inputs[i] = fetch_input(results, def->input[i]);
        }
        require(shoal_kernel_estimate_cost(self->kernel, inputs) != SHOAL_COST_BLOCKING,
                "run a blocking kernel");
        uint64_t cpu_start = get_cpu_time_ns();
        uint64_t start = shoal_now_ns();
        /* The reply reports the result from `self->error`. */
        (void)shoal_kernel_run(self->kernel, inputs, self->outputs, &self->error);
        self->wall_ns = shoal_min(self->wall_ns, shoal_now_ns() - start);
        self->cpu_ns += run > 0 ? (get_cpu_time_ns() - cpu_start) / (uint64_t)(run_count - 1) : 0;
    }
    free(inputs);
}

static void send_reply(node_result *self, bool with_outputs)
{
    int64_t numbers[] = {self->error.code, (int64_t)self->wall_ns, (int64_t)self->cpu_ns};
    ProtobufCBinaryData message = {strlen(self->error.message), (uint8_t *)self->error.message};
    Shoal__Tf__AttrValue__ListValue list = SHOAL__TF__ATTR_VALUE__LIST_VALUE__INIT;
    list.i = numbers;
    list.n_i = SHOAL_COUNT_OF(numbers);
    list.s = &message;
    list.n_s = 1;
    list.n_tensor = with_outputs && self->error.code == SHOAL_OK ? self->kernel->output_count : 0;
    list.tensor = allocate_array(list.n_tensor, sizeof *list.tensor);
    shoal_outgoing_message outgoing = {};
    for (size_t i = 0; i < list.n_tensor; i++) {
        require(shoal_tensor_encode(self->outputs[i], &outgoing, &list.tensor[i], &fatal_error) ==
                    SHOAL_OK,
                "encode");
    }
    uint64_t size_bytes = protobuf_c_message_get_packed_size(&list.base);
    uint8_t *bytes = allocate_array(size_bytes, 1);
    protobuf_c_message_pack(&list.base, bytes);
    fwrite(&size_bytes, sizeof size_bytes, 1, stdout);
    fwrite(bytes, 1, size_bytes, stdout);
    free(bytes);
    free(list.tensor);
    shoal_outgoing_clear(&outgoing);
}

static void run_graph(const Shoal__Tf__GraphDef *graph)
{
    shoal_kernel_env env = {.device = "/job:ps/replica:0/task:0/device:CPU:0"};
    require(shoal_variable_store_new(env.device, &env.variables, &fatal_error) == SHOAL_OK,
            "create the variable store");
    node_result *results = allocate_array(graph->n_node, sizeof *results);
    for (size_t i = 0; i < graph->n_node; i++) {
        run_node(&env, graph->node[i], results, &results[i]);
    }
    for (size_t i = 0; i < graph->n_node; i++) {
        /* The outputs of a node whose name starts with '_' are not returned. */
        send_reply(&results[i], graph->node[i]->name[0] != '_');
    }
    fflush(stdout);
    for (size_t i = 0; i < graph->n_node; i++) {
        release_outputs(&results[i]);
        free(results[i].outputs);
        shoal_kernel_free(results[i].kernel);
    }
    free(results);
    shoal_variable_store_free(env.variables);
}

static void list_kernels(void)
{
    for (const shoal_kernel_family *const *family = shoal_kernel_families; *family; family++) {
        for (size_t i = 0; i < (*family)->def_count; i++) {
            const shoal_kernel_def *def = &(*family)->defs[i];
            printf("%s\t%s\t%s\t", (*family)->title, def->op, def->outputs);
            for (shoal_dtype dtype = 1; dtype <= SHOAL_UINT64; dtype++) {
                if (shoal_types_contain(def->types & ~(SHOAL_TYPES_STORAGE | SHOAL_TYPE(VARIANT)),
                                        dtype)) {
                    printf("%s ", shoal_dtype_name(dtype));
                }
            }
            printf("\n");
        }
    }
}

int main(int argc, char **argv)
{
    if (argc == 2 && strcmp(argv[1], "--list") == 0) {
        list_kernels();
        return 0;
    }
    if (argc == 2) {
        shoal_isa_override(shoal_min(strtoul(argv[1], nullptr, 10), shoal_isa_detect()));
    }
    uint64_t size_bytes;
    while (fread(&size_bytes, sizeof size_bytes, 1, stdin) == 1) {
        uint8_t *bytes = allocate_array(size_bytes, 1);
        require(fread(bytes, 1, size_bytes, stdin) == size_bytes, "read a request");
        shoal_proto_arena arena = {};
        Shoal__Tf__GraphDef *graph;
        require(shoal_proto_unpack(&shoal__tf__graph_def__descriptor, bytes, size_bytes, &arena,
                                   &graph, &fatal_error) == SHOAL_OK,
                "unpack a request");
        run_graph(graph);
        shoal_proto_arena_clear(&arena);
        require(shoal_pool_get_used_bytes() == 0, "release every buffer");
        free(bytes);
    }
    return 0;
}
