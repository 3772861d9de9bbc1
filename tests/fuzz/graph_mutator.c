/* A structure-aware mutator for GraphDefs. Few byte-level mutations would reach a kernel. */
#include <string.h>

#include "fuzz/fuzz.h"
#include "rpc/protobuf/unpack.h"
#include "server/kernels/registry.h"
#include "simd/loops.h"

constexpr size_t MUTATIONS_MAX = 3;

size_t LLVMFuzzerMutate(uint8_t *data, size_t size_bytes, size_t size_bytes_max);
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size_bytes, size_t size_bytes_max,
                               unsigned seed);

typedef struct mutator {
    unsigned seed;
    shoal_proto_arena arena;
    Shoal__Tf__NodeDef **nodes;
    size_t node_count;
} mutator;

static size_t draw_below(mutator *self, size_t end)
{
    return (size_t)rand_r(&self->seed) % end;
}

#define PICK(self, array, count) ((array)[draw_below(self, count)])

/* Returns a copy of the pointer array `list` with `item` appended, and increments `*count`. */
static void *append_pointer(mutator *self, const void *list, size_t *count, void *item)
{
    void **extended = shoal_proto_arena_allocate(&self->arena, (*count + 1) * sizeof *extended);
    require(extended != nullptr);
    if (*count > 0) {
        memcpy(extended, list, *count * sizeof *extended);
    }
    extended[(*count)++] = item;
    return extended;
}

static int64_t draw_number(mutator *self)
{
    static const int64_t boundary_values[] = {
        17,
        33,
        64,
        1000,
        65536,
        INT32_MAX,
        INT32_MIN,
        INT64_C(1) << 32,
        INT64_C(1) << 61,
        INT64_MAX,
        INT64_MIN,
    };
    return draw_below(self, 3) > 0 ? (int64_t)draw_below(self, 8) - 2
                                   : PICK(self, boundary_values, SHOAL_COUNT_OF(boundary_values));
}

static void mutate_shape(mutator *self, Shoal__Tf__TensorShapeProto *shape)
{
    size_t choice = draw_below(self, 4);
    if (choice == 0 || shape->n_dim == 0) {
        Shoal__Tf__TensorShapeProto__Dim *dim =
            shoal_proto_arena_allocate(&self->arena, sizeof *dim);
        require(dim != nullptr);
        shoal__tf__tensor_shape_proto__dim__init(dim);
        dim->size = (int64_t)draw_below(self, 3);
        shape->dim = append_pointer(self, shape->dim, &shape->n_dim, dim);
    } else if (choice == 1) {
        shape->n_dim--;
    } else {
        PICK(self, shape->dim, shape->n_dim)->size = draw_number(self);
    }
}

/* The seeds store values in repeated fields, which are valid for any shape at least as large. */
static void mutate_tensor(mutator *self, Shoal__Tf__TensorProto *tensor)
{
    size_t choice = draw_below(self, 8);
    if (choice < 5 && tensor->n_int_val > 0) {
        PICK(self, tensor->int_val, tensor->n_int_val) = (int32_t)draw_number(self);
    } else if (choice < 5 && tensor->n_int64_val > 0) {
        PICK(self, tensor->int64_val, tensor->n_int64_val) = draw_number(self);
    } else if (choice == 5) {
        tensor->dtype = (int32_t)draw_below(self, SHOAL_DTYPE_END);
    } else if (tensor->tensor_shape != nullptr) {
        mutate_shape(self, tensor->tensor_shape);
        tensor->n_float_val = 0;
        tensor->n_int_val = shoal_min(tensor->n_int_val, draw_below(self, 4));
        tensor->n_int64_val = shoal_min(tensor->n_int64_val, draw_below(self, 4));
    }
}

static void mutate_value(mutator *self, Shoal__Tf__AttrValue *value)
{
    switch (value->value_case) {
    case SHOAL__TF__ATTR_VALUE__VALUE_I:
        value->i = draw_number(self);
        break;
    case SHOAL__TF__ATTR_VALUE__VALUE_B:
        value->b = !value->b;
        break;
    case SHOAL__TF__ATTR_VALUE__VALUE_TYPE:
        value->type = (int32_t)draw_below(self, SHOAL_DTYPE_END);
        break;
    case SHOAL__TF__ATTR_VALUE__VALUE_SHAPE:
        mutate_shape(self, value->shape);
        break;
    case SHOAL__TF__ATTR_VALUE__VALUE_TENSOR:
        mutate_tensor(self, value->tensor);
        break;
    default:
        break;
    }
}

/* Replaces one dtype throughout the graph, so that its nodes stay consistent. */
static void mutate_type(mutator *self)
{
    static const int32_t common_dtypes[] = {SHOAL_FLOAT32, SHOAL_FLOAT32, SHOAL_INT32, SHOAL_INT64};
    int32_t from = PICK(self, common_dtypes, SHOAL_COUNT_OF(common_dtypes));
    int32_t to = (int32_t)draw_below(self, SHOAL_DTYPE_END);
    for (size_t i = 0; i < self->node_count; i++) {
        for (size_t j = 0; j < self->nodes[i]->n_attr; j++) {
            Shoal__Tf__AttrValue *value = self->nodes[i]->attr[j]->value;
            int kind = value != nullptr ? (int)value->value_case : 0;
            int32_t *type = kind == SHOAL__TF__ATTR_VALUE__VALUE_TYPE     ? &value->type
                            : kind == SHOAL__TF__ATTR_VALUE__VALUE_TENSOR ? &value->tensor->dtype
                                                                          : nullptr;
            if (type != nullptr && *type == from) {
                *type = to;
            }
        }
    }
}

/* Returns a random op from the kernel family of `op`, or a control flow op if it has no kernel. */
static const char *draw_related_op(mutator *self, const char *op)
{
    static const char *const control_flow_ops[] = {
        "Switch", "RefSwitch", "_SwitchN", "Merge",    "RefMerge",      "Enter",
        "Exit",   "LoopCond",  "Identity", "RefEnter", "NextIteration", "ControlTrigger",
    };
    const shoal_kernel_def *def = shoal_kernel_def_find(op);
    for (const shoal_kernel_family *const *family = shoal_kernel_families; *family; family++) {
        for (size_t i = 0; i < (*family)->def_count; i++) {
            if (&(*family)->defs[i] == def) {
                return PICK(self, (*family)->defs, (*family)->def_count).op;
            }
        }
    }
    return PICK(self, control_flow_ops, SHOAL_COUNT_OF(control_flow_ops));
}

static void mutate_inputs(mutator *self, Shoal__Tf__NodeDef *node)
{
    const Shoal__Tf__NodeDef *other = PICK(self, self->nodes, self->node_count);
    char *source = other->n_input > 0 && draw_below(self, 2) == 0
                       ? PICK(self, other->input, other->n_input)
                       : other->name;
    size_t choice = draw_below(self, 4);
    if (choice == 0 || node->n_input == 0) {
        node->input = append_pointer(self, node->input, &node->n_input, source);
    } else if (choice == 1) {
        node->n_input--;
    } else {
        PICK(self, node->input, node->n_input) = source;
    }
}

static void mutate_node(mutator *self)
{
    Shoal__Tf__NodeDef *node = PICK(self, self->nodes, self->node_count);
    size_t choice = draw_below(self, 10);
    if (choice == 0) {
        mutate_type(self);
    } else if (choice <= 2 && strcmp(node->op, "Const") != 0) {
        node->op = (char *)draw_related_op(self, node->op);
    } else if (choice <= 4 && node->n_input > 0) {
        mutate_inputs(self, node);
    } else if (node->n_attr > 0) {
        Shoal__Tf__AttrValue *value = PICK(self, node->attr, node->n_attr)->value;
        if (value != nullptr) {
            mutate_value(self, value);
        }
    }
}

/* Returns the new size of `data`, or 0 with `data` unchanged if it is not a GraphDef or the result
 * exceeds `size_bytes_max`. */
static size_t mutate_graph(mutator *self, uint8_t *data, size_t size_bytes, size_t size_bytes_max)
{
    Shoal__Tf__GraphDef *graph;
    if (shoal_proto_unpack(&shoal__tf__graph_def__descriptor, data, size_bytes, &self->arena,
                           &graph, nullptr) != SHOAL_OK) {
        return 0;
    }
    self->nodes = graph->node;
    self->node_count = graph->n_node;
    if (graph->library != nullptr && graph->library->n_function > 0 && draw_below(self, 2) == 0) {
        const Shoal__Tf__FunctionDef *function =
            PICK(self, graph->library->function, graph->library->n_function);
        self->nodes = function->node_def;
        self->node_count = function->n_node_def;
    }
    for (size_t count = 1 + draw_below(self, MUTATIONS_MAX); count > 0 && self->node_count > 0;
         count--) {
        mutate_node(self);
    }
    return shoal__tf__graph_def__get_packed_size(graph) <= size_bytes_max
               ? shoal__tf__graph_def__pack(graph, data)
               : 0;
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size_bytes, size_t size_bytes_max,
                               unsigned seed)
{
    mutator self = {.seed = seed};
    size_t mutated_bytes =
        draw_below(&self, 8) > 0 ? mutate_graph(&self, data, size_bytes, size_bytes_max) : 0;
    shoal_proto_arena_clear(&self.arena);
    return mutated_bytes > 0 ? mutated_bytes : LLVMFuzzerMutate(data, size_bytes, size_bytes_max);
}
