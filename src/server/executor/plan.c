#include "server/executor/plan.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/hash_table.h"
#include "rpc/protobuf/unpack.h"
#include "server/executor/step_trace.h"

typedef struct symbol {
    UT_hash_handle hh;
    shoal_node *node;
    uint32_t argument; /* The argument's index, if `node` is the arguments node. */
    const char *text;  /* In the `results` table: the name of the returned value. */
} symbol;

typedef struct compiler {
    const shoal_function *function;
    shoal_client_context *client;
    shoal_graph_plan *plan;
    shoal_error *error;

    shoal_proto_arena arena; /* Backs all the fields below. */
    Shoal__Tf__FunctionDef *definition;
    symbol *names;
    symbol *results;
    shoal_source_edge *source_edges;
    size_t source_edge_count;
} compiler;

static shoal_code define_symbol(compiler *c, symbol **table, const char *name, symbol value)
{
    symbol *entry;
    HASH_FIND_STR(*table, name, entry);
    if (entry != nullptr) {
        return shoal_fail(c->error, SHOAL_INVALID_ARGUMENT, "\"%s\" is defined twice", name);
    }
    entry = shoal_proto_arena_allocate(&c->arena, sizeof *entry);
    if (entry == nullptr) {
        return shoal_fail_memory(c->error, "a plan");
    }
    *entry = value;
    HASH_ADD_KEYPTR(hh, *table, name, strlen(name), entry);
    return HASH_ADD_FAILED(entry) ? shoal_fail_memory(c->error, "a plan") : SHOAL_OK;
}

static shoal_code add_signature(compiler *c)
{
    const Shoal__Tf__OpDef *signature = c->definition->signature;
    shoal_node *arguments = &c->plan->nodes[SHOAL_ARGUMENTS_NODE];
    arguments->op =
        (shoal_operator){.kind = SHOAL_OPERATOR_ARGUMENTS, .output_count = signature->n_input_arg};
    c->plan->nodes[SHOAL_RESULTS_NODE].op =
        (shoal_operator){.kind = SHOAL_OPERATOR_RESULTS, .input_count = signature->n_output_arg};
    for (uint32_t i = 0; i < signature->n_input_arg; i++) {
        SHOAL_TRY(define_symbol(c, &c->names, signature->input_arg[i]->name,
                                (symbol){.node = arguments, .argument = i}));
    }
    for (size_t i = 0; i < c->definition->n_ret; i++) {
        const Shoal__Tf__StringEntry *result = c->definition->ret[i];
        SHOAL_TRY(define_symbol(c, &c->results, result->key, (symbol){.text = result->value}));
    }
    return SHOAL_OK;
}

static shoal_code add_node(compiler *c, const Shoal__Tf__NodeDef *definition, shoal_node *node)
{
    /* A function traced before its client joined a cluster uses "localhost" for every task. */
    if (shoal_device_name_is_remote(definition->device, &c->client->device) &&
        strstr(definition->device, "/job:localhost") == nullptr) {
        return shoal_fail(c->error, SHOAL_UNIMPLEMENTED,
                          "node \"%s\" is placed on %s, and the native engine does not split a "
                          "function across tasks" SHOAL_USE_TENSORFLOW_HINT,
                          definition->name, definition->device);
    }
    shoal_kernel_node description = {
        .op = definition->op,
        .name = definition->name,
        .attributes = definition->attr,
        .attribute_count = definition->n_attr,
        .is_in_function = !c->function->is_graph,
    };
    for (size_t i = 0; i < definition->n_input; i++) {
        description.input_count += definition->input[i][0] != '^';
    }
    if (shoal_operator_init(&node->op, c->client, c->function, &description, true, c->error) !=
        SHOAL_OK) {
        return shoal_operator_annotate_error(&node->op, c->error);
    }
    node->timeline_label = shoal_format_timeline_label(definition);
    if (node->timeline_label == nullptr) {
        return shoal_fail_memory(c->error, "a plan");
    }
    return define_symbol(c, &c->names, definition->name, (symbol){.node = node});
}

static const symbol *find_symbol(const compiler *c, const char *name, size_t name_bytes)
{
    symbol *entry;
    HASH_FIND(hh, c->names, name, name_bytes, entry);
    return entry;
}

/* Resolves an input `text`: "argument" or "node:output:index" in a function, and "node" or
 * "node:index" in a graph. Returns false if it names no value. */
static bool find_value(const compiler *c, const char *text, shoal_source_edge *out)
{
    const symbol *entry = find_symbol(c, text, strlen(text));
    if (entry != nullptr) {
        out->source = entry->node;
        out->edge.output = entry->argument;
        return entry->argument < entry->node->op.output_count;
    }
    const char *last_colon = strrchr(text, ':');
    if (last_colon == nullptr) {
        return false;
    }
    char *end;
    size_t output_index = strtoul(last_colon + 1, &end, 10);
    const char *name_end =
        c->function->is_graph ? last_colon : memrchr(text, ':', (size_t)(last_colon - text));
    entry = name_end != nullptr && *end == '\0' ? find_symbol(c, text, (size_t)(name_end - text))
                                                : nullptr;
    if (entry == nullptr || entry->node->op.kind == SHOAL_OPERATOR_ARGUMENTS) {
        return false;
    }
    if (name_end != last_colon && !shoal_operator_find_output(&entry->node->op, name_end + 1,
                                                              (size_t)(last_colon - name_end - 1),
                                                              output_index, &output_index)) {
        return false;
    }
    out->source = entry->node;
    out->edge.output = (uint32_t)output_index;
    return output_index < entry->node->op.output_count;
}

/* Adds an edge from `text` to `target`. `*input` counts the data inputs connected so far. */
static shoal_code connect_input(compiler *c, const char *text, shoal_node *target, uint32_t *input)
{
    shoal_source_edge *source_edge = &c->source_edges[c->source_edge_count++];
    *source_edge = (shoal_source_edge){.edge = {.target = target, .output = SHOAL_CONTROL_EDGE}};
    if (text[0] == '^') {
        const symbol *entry = find_symbol(c, text + 1, strlen(text + 1));
        source_edge->source = entry != nullptr ? entry->node : nullptr;
    } else if (find_value(c, text, source_edge)) {
        source_edge->edge.input = (*input)++;
    } else {
        source_edge->source = nullptr;
    }
    if (source_edge->source == nullptr) {
        shoal_error_set(c->error, SHOAL_INVALID_ARGUMENT, "the input \"%s\" is not defined", text);
        return shoal_operator_annotate_error(&target->op, c->error);
    }
    source_edge->source->edge_count++;
    bool is_later_data_input =
        source_edge->edge.output != SHOAL_CONTROL_EDGE && source_edge->edge.input > 0;
    target->pending_count += !(target->op.kind == SHOAL_OPERATOR_MERGE && is_later_data_input);
    return SHOAL_OK;
}

static shoal_code connect_results(compiler *c)
{
    const Shoal__Tf__OpDef *signature = c->definition->signature;
    for (uint32_t input = 0; input < signature->n_output_arg;) {
        const char *name = signature->output_arg[input]->name;
        symbol *result;
        HASH_FIND_STR(c->results, name, result);
        if (result == nullptr || result->text[0] == '^') {
            return shoal_fail(c->error, SHOAL_INVALID_ARGUMENT, "the result \"%s\" has no source",
                              name);
        }
        SHOAL_TRY(connect_input(c, result->text, &c->plan->nodes[SHOAL_RESULTS_NODE], &input));
    }
    return SHOAL_OK;
}

static shoal_code connect_nodes(compiler *c)
{
    const Shoal__Tf__FunctionDef *definition = c->definition;
    size_t count = definition->signature->n_output_arg;
    for (size_t i = 0; i < definition->n_node_def; i++) {
        count += definition->node_def[i]->n_input;
    }
    c->source_edges = shoal_proto_arena_allocate(&c->arena, count * sizeof *c->source_edges);
    c->plan->edges = calloc(count + 1, sizeof *c->plan->edges);
    if (c->source_edges == nullptr || c->plan->edges == nullptr) {
        return shoal_fail_memory(c->error, "a plan");
    }
    for (size_t i = 0; i < definition->n_node_def; i++) {
        const Shoal__Tf__NodeDef *node = definition->node_def[i];
        uint32_t input = 0;
        for (size_t j = 0; j < node->n_input; j++) {
            SHOAL_TRY(connect_input(c, node->input[j], &c->plan->nodes[SHOAL_FIRST_BODY_NODE + i],
                                    &input));
        }
    }
    return connect_results(c);
}

/* Groups the edges by source, and sets `is_last_use` on the last edge of each output. */
static shoal_code group_edges(compiler *c)
{
    shoal_graph_plan *plan = c->plan;
    shoal_edge *next = plan->edges;
    for (shoal_node *node = plan->nodes; node < plan->nodes + plan->node_count; node++) {
        node->edges = next;
        next += node->edge_count;
        node->edge_count = 0;
        plan->output_count_max = shoal_max(plan->output_count_max, node->op.output_count);
    }
    for (size_t i = 0; i < c->source_edge_count; i++) {
        shoal_node *source = c->source_edges[i].source;
        if (!source->is_fused) {
            source->edges[source->edge_count++] = c->source_edges[i].edge;
        }
    }

    const shoal_node **last_source = calloc(plan->output_count_max + 1, sizeof *last_source);
    if (last_source == nullptr) {
        return shoal_fail_memory(c->error, "a plan");
    }
    for (shoal_node *node = plan->nodes; node < plan->nodes + plan->node_count; node++) {
        for (size_t i = node->edge_count; i-- > 0;) {
            shoal_edge *edge = &node->edges[i];
            if (edge->output != SHOAL_CONTROL_EDGE) {
                edge->is_last_use = last_source[edge->output] != node;
                last_source[edge->output] = node;
            }
        }
    }
    free(last_source);
    return SHOAL_OK;
}

static shoal_code compile_function(compiler *c)
{
    SHOAL_TRY(shoal_proto_unpack(&shoal__tf__function_def__descriptor, c->function->definition,
                                 c->function->definition_bytes, &c->arena, &c->definition,
                                 c->error));
    size_t body_count = c->definition->n_node_def;
    c->plan->nodes = calloc(SHOAL_FIRST_BODY_NODE + body_count, sizeof *c->plan->nodes);
    if (c->plan->nodes == nullptr) {
        return shoal_fail_memory(c->error, "a plan");
    }
    c->plan->node_count = SHOAL_FIRST_BODY_NODE + body_count;
    SHOAL_TRY(add_signature(c));
    for (size_t i = 0; i < body_count; i++) {
        SHOAL_TRY(
            add_node(c, c->definition->node_def[i], &c->plan->nodes[SHOAL_FIRST_BODY_NODE + i]));
    }
    SHOAL_TRY(connect_nodes(c));
    SHOAL_TRY(shoal_graph_plan_fuse(c->plan, c->source_edges, c->source_edge_count, c->error));
    SHOAL_TRY(group_edges(c));
    return shoal_graph_plan_assign_frames(c->plan, c->error);
}

shoal_code shoal_graph_plan_compile(shoal_function *function, shoal_client_context *client,
                                    shoal_error *error)
{
    compiler c = {.function = function, .client = client, .error = error};
    c.plan = calloc(1, sizeof *c.plan);
    shoal_code code = c.plan != nullptr ? compile_function(&c) : shoal_fail_memory(error, "a plan");
    HASH_CLEAR(hh, c.names);
    HASH_CLEAR(hh, c.results);
    shoal_proto_arena_clear(&c.arena);

    shoal_graph_plan *expected = nullptr;
    if (code != SHOAL_OK || !atomic_compare_exchange_strong(&function->plan, &expected, c.plan)) {
        shoal_graph_plan_free(c.plan);
    }
    return code;
}

void shoal_graph_plan_free(shoal_graph_plan *plan)
{
    if (plan == nullptr) {
        return;
    }
    for (size_t i = 0; i < plan->node_count; i++) {
        shoal_operator_clear(&plan->nodes[i].op);
        free(plan->nodes[i].timeline_label);
    }
    free(plan->frames);
    free(plan->edges);
    free(plan->nodes);
    free(plan);
}
