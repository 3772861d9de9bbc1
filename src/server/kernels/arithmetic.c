/* Element-wise arithmetic, comparisons and casts. Binary ops broadcast their operands. */
#include <stdio.h>
#include <stdlib.h>

#include "server/kernels/kernel_util.h"
#include "server/kernels/layout.h"

static shoal_code map_to_output(shoal_kernel_call *call, shoal_map_op op, const shoal_shape *shape,
                                const shoal_tensor *left, const shoal_tensor *right)
{
    SHOAL_TRY(shoal_output_reuse(call, op >= SHOAL_MAP_IS_NAN ? SHOAL_BOOL : left->dtype, shape));
    shoal_tensor_map(op, call->outputs[0], left, right);
    return SHOAL_OK;
}

static shoal_code run_unary(shoal_kernel_call *call)
{
    const shoal_tensor *x = call->inputs[0];
    return map_to_output(call, call->variant, &x->shape, x, x);
}

/* TensorFlow's graph optimizer fuses a chain of unary ops into _UnaryOpsComposition. The kernel
 * state is an array of their shoal_map_op values, terminated by SHOAL_MAP_END. */
static shoal_code prepare_chain(shoal_kernel *kernel, const shoal_kernel_node *node,
                                shoal_error *error)
{
    const Shoal__Tf__AttrValue *names = SHOAL_ATTRIBUTE(node, "op_names", LIST);
    if (names == nullptr || names->list->n_s == 0) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "attribute op_names is missing or empty");
    }
    shoal_map_op *chain = kernel->state = calloc(names->list->n_s + 1, sizeof *chain);
    if (chain == nullptr) {
        return shoal_fail_memory(error, "the op_names list");
    }
    for (size_t i = 0; i < names->list->n_s; i++) {
        char name[32];
        snprintf(name, sizeof name, "%.*s", (int)names->list->s[i].len, names->list->s[i].data);
        const shoal_kernel_def *def = shoal_kernel_def_find(name);
        if (def == nullptr || def->run != run_unary || (def->types & SHOAL_TYPES_FLOAT) == 0 ||
            def->variant >= SHOAL_MAP_IS_NAN) {
            return shoal_fail(error, SHOAL_UNIMPLEMENTED, "no native kernel for %s", name);
        }
        chain[i] = def->variant;
    }
    chain[names->list->n_s] = SHOAL_MAP_END;
    return SHOAL_OK;
}

static shoal_code run_chain(shoal_kernel_call *call)
{
    const shoal_map_op *op = call->kernel->state;
    const shoal_tensor *x = call->inputs[0];
    SHOAL_TRY(map_to_output(call, *op, &x->shape, x, x));
    while (*++op != SHOAL_MAP_END) {
        shoal_tensor_map(*op, call->outputs[0], call->outputs[0], call->outputs[0]);
    }
    return SHOAL_OK;
}

static shoal_code check_right_operand(const shoal_kernel_call *call, const shoal_tensor *right)
{
    switch (call->variant) {
    case SHOAL_MAP_DIVIDE:
    case SHOAL_MAP_FLOOR_DIVIDE:
    case SHOAL_MAP_REMAINDER:
    case SHOAL_MAP_FLOOR_REMAINDER:
        return shoal_require_nonzero_divisor(call, right);
    case SHOAL_MAP_POWER:
        if (shoal_types_contain(SHOAL_TYPES_SIGNED, right->dtype)) {
            size_t element_bytes = shoal_dtype_size(right->dtype);
            const int8_t *sign_bytes = (const int8_t *)right->data + element_bytes - 1;
            for (size_t i = 0; i < right->count; i++) {
                SHOAL_REQUIRE(call, sign_bytes[i * element_bytes] >= 0,
                              "Integers to negative integer powers are not allowed");
            }
        }
        return SHOAL_OK;
    default:
        return SHOAL_OK;
    }
}

static shoal_code run_binary(shoal_kernel_call *call)
{
    const shoal_tensor *left = call->inputs[0];
    const shoal_tensor *right = call->inputs[1];
    shoal_map_op op = call->variant;
    shoal_shape shape = left->shape;
    if (!shoal_shape_broadcast(&shape, &right->shape)) {
        SHOAL_REQUIRE(call, !call->attributes->incompatible_shape_error,
                      "Incompatible shapes: %s vs. %s", SHOAL_SHAPE_STRING(left),
                      SHOAL_SHAPE_STRING(right));
        return shoal_output_set_bool(call, op == SHOAL_MAP_NOT_EQUAL);
    }
    if (left->count > 0) {
        SHOAL_TRY(check_right_operand(call, right));
    }
    /* The quotient is rounded to its own type before the floor is taken. */
    if (op == SHOAL_MAP_FLOOR_DIVIDE && shoal_types_contain(SHOAL_TYPES_FLOAT, left->dtype)) {
        SHOAL_TRY(map_to_output(call, SHOAL_MAP_DIVIDE, &shape, left, right));
        shoal_tensor_map(SHOAL_MAP_FLOOR, call->outputs[0], call->outputs[0], call->outputs[0]);
        return SHOAL_OK;
    }
    /* Optimizers raise entire slot variables to the powers 2 and 0.5, and pow() does not
     * vectorize. */
    if (op == SHOAL_MAP_POWER && right->count == 1) {
        double exponent = shoal_tensor_get_real(right, 0);
        if (exponent == 2 || exponent == 0.5) {
            op = exponent == 2 ? SHOAL_MAP_SQUARE : SHOAL_MAP_HALF_POWER;
            right = left;
        }
    }
    return map_to_output(call, op, &shape, left, right);
}

static shoal_code run_clip(shoal_kernel_call *call)
{
    const shoal_tensor *x = call->inputs[0];
    for (size_t i = 1; i <= 2; i++) {
        if (call->inputs[i]->shape.rank > 0) {
            SHOAL_TRY(
                shoal_require_shape(call, &call->inputs[i]->shape, &x->shape, "a clip bound"));
        }
    }
    SHOAL_TRY(shoal_output_new(call, x->dtype, &x->shape));
    shoal_tensor_map(SHOAL_MAP_MINIMUM, call->outputs[0], x, call->inputs[2]);
    shoal_tensor_map(SHOAL_MAP_MAXIMUM, call->outputs[0], call->outputs[0], call->inputs[1]);
    return SHOAL_OK;
}

static shoal_code run_add_n(shoal_kernel_call *call)
{
    const shoal_tensor *first = call->inputs[0];
    for (size_t i = 1; i < call->input_count; i++) {
        SHOAL_TRY(shoal_require_shape(call, &call->inputs[i]->shape, &first->shape, "each input"));
    }
    SHOAL_TRY(shoal_output_reuse(call, first->dtype, &first->shape));
    const void **terms = malloc(call->input_count * sizeof *terms);
    if (terms == nullptr) {
        return shoal_fail_memory(call->error, "the input pointers of AddN");
    }
    for (size_t i = 0; i < call->input_count; i++) {
        terms[i] = call->inputs[i]->data;
    }
    shoal_find_reduce_kernel(first->dtype, SHOAL_SUM)(&(shoal_reduce_args){
        .out = call->outputs[0]->data,
        .inputs = terms,
        .input_count = (uint32_t)call->input_count,
        .count = first->count,
    });
    free(terms);
    return SHOAL_OK;
}

#define CASTABLE (SHOAL_TYPES_REAL | SHOAL_TYPE(BOOL))

static shoal_code prepare_cast(shoal_kernel *kernel, const shoal_kernel_node *, shoal_error *error)
{
    if (!shoal_types_contain(CASTABLE, kernel->attributes.out_type)) {
        return shoal_fail(error, SHOAL_UNIMPLEMENTED, "no native kernel for DstT=%s",
                          shoal_dtype_name(kernel->attributes.out_type));
    }
    if (kernel->attributes.truncate) {
        return shoal_fail(error, SHOAL_UNIMPLEMENTED, "no native kernel for Truncate=true");
    }
    return SHOAL_OK;
}

static shoal_code run_cast(shoal_kernel_call *call)
{
    return shoal_tensor_cast(call->inputs[0], call->attributes->out_type, call->outputs,
                             call->error);
}

#define UNARY(op, types, map_op) \
    SHOAL_KERNEL(op, "T", "y", types, run_unary, .variant = SHOAL_MAP_##map_op, .is_map = true)
#define BINARY(op, types, map_op)                                                                 \
    SHOAL_KERNEL(op, "TT", "z", types, run_binary, .variant = SHOAL_MAP_##map_op, .is_map = true, \
                 .cost = shoal_estimate_broadcast_cost)

#define FLOAT SHOAL_TYPES_FLOAT
#define INTEGER SHOAL_TYPES_INTEGER
#define REAL SHOAL_TYPES_REAL
#define NUMBER SHOAL_TYPES_NUMBER
#define SIGNED_REAL (SHOAL_TYPES_FLOAT | SHOAL_TYPES_SIGNED)
#define LOGICAL SHOAL_TYPE(BOOL)

static const shoal_kernel_def defs[] = {
    BINARY("Add", NUMBER, ADD),
    BINARY("AddV2", NUMBER, ADD),
    BINARY("Sub", NUMBER, SUBTRACT),
    BINARY("Mul", NUMBER, MULTIPLY),
    BINARY("Div", REAL, DIVIDE),
    BINARY("RealDiv", FLOAT, DIVIDE),
    BINARY("TruncateDiv", INTEGER, DIVIDE),
    BINARY("FloorDiv", REAL, FLOOR_DIVIDE),
    BINARY("Mod", SIGNED_REAL, REMAINDER),
    BINARY("TruncateMod", SIGNED_REAL, REMAINDER),
    BINARY("FloorMod", REAL, FLOOR_REMAINDER),
    BINARY("DivNoNan", FLOAT, DIVIDE_OR_ZERO),
    BINARY("MulNoNan", FLOAT, MULTIPLY_OR_ZERO),
    BINARY("Pow", SIGNED_REAL, POWER),
    BINARY("SquaredDifference", SIGNED_REAL, SQUARED_DIFFERENCE),
    BINARY("Minimum", REAL, MINIMUM),
    BINARY("Maximum", REAL, MAXIMUM),
    BINARY("BitwiseAnd", INTEGER, AND),
    BINARY("BitwiseOr", INTEGER, OR),
    BINARY("BitwiseXor", INTEGER, XOR),
    BINARY("LogicalAnd", LOGICAL, AND),
    BINARY("LogicalOr", LOGICAL, OR),
    BINARY("Equal", REAL | LOGICAL, EQUAL),
    BINARY("NotEqual", REAL | LOGICAL, NOT_EQUAL),
    BINARY("Less", REAL, LESS),
    BINARY("LessEqual", REAL, LESS_EQUAL),
    BINARY("Greater", REAL, GREATER),
    BINARY("GreaterEqual", REAL, GREATER_EQUAL),
    UNARY("LogicalNot", LOGICAL, NOT),
    UNARY("Neg", SIGNED_REAL | SHOAL_TYPES_COMPLEX, NEGATE),
    UNARY("Abs", SIGNED_REAL, ABSOLUTE),
    UNARY("Sign", SIGNED_REAL, SIGN),
    UNARY("Square", REAL, SQUARE),
    UNARY("Sqrt", FLOAT, SQRT),
    UNARY("Rsqrt", FLOAT, RSQRT),
    UNARY("Reciprocal", FLOAT, RECIPROCAL),
    UNARY("Floor", FLOAT, FLOOR),
    UNARY("Ceil", FLOAT, CEIL),
    UNARY("Round", FLOAT, ROUND),
    UNARY("Rint", FLOAT, ROUND),
    UNARY("Exp", FLOAT, EXP),
    UNARY("Expm1", FLOAT, EXPM1),
    UNARY("Log", FLOAT, LOG),
    UNARY("Log1p", FLOAT, LOG1P),
    UNARY("Sin", FLOAT, SIN),
    UNARY("Cos", FLOAT, COS),
    UNARY("Tanh", FLOAT, TANH),
    UNARY("Sigmoid", FLOAT, SIGMOID),
    UNARY("IsNan", FLOAT, IS_NAN),
    UNARY("IsInf", FLOAT, IS_INFINITE),
    UNARY("IsFinite", FLOAT, IS_FINITE),
    SHOAL_KERNEL("_UnaryOpsComposition", "T", "y", FLOAT, run_chain, .prepare = prepare_chain,
                 .release = free),
    SHOAL_KERNEL("Relu", "T", "activations", REAL, run_unary, .variant = SHOAL_MAP_RELU),
    SHOAL_KERNEL("ClipByValue", "TTT", "output", REAL, run_clip),
    SHOAL_KERNEL("AddN", "TT*", "sum", NUMBER, run_add_n),
    SHOAL_KERNEL("Cast", "T", "y", CASTABLE, run_cast, .prepare = prepare_cast),
};

SHOAL_KERNEL_FAMILY(shoal_arithmetic_kernels, "Arithmetic", defs);
