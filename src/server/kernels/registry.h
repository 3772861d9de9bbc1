/* The registry of native kernels. Each source file of kernels contributes one family. */
#ifndef SHOAL_SERVER_KERNELS_REGISTRY_H
#define SHOAL_SERVER_KERNELS_REGISTRY_H

#include "base/macros.h"
#include "server/kernels/kernel.h"

typedef struct shoal_kernel_family {
    const char *title; /* The section heading in docs/native-ops.md. */
    const shoal_kernel_def *defs;
    size_t def_count;
} shoal_kernel_family;

/* Initializes a shoal_kernel_def. The variadic arguments are `run`, followed by designated
 * initializers for any optional fields. */
#define SHOAL_KERNEL(name, input_letters, output_names, type_set, ...) \
    {.op = (name),                                                     \
     .inputs = (input_letters),                                        \
     .outputs = (output_names),                                        \
     .types = (type_set),                                              \
     .run = __VA_ARGS__}

/* Defines the family `name` from the array `defs`. It must also be listed in registry.c. */
#define SHOAL_KERNEL_FAMILY(name, title, defs) \
    const shoal_kernel_family name = {title, defs, SHOAL_COUNT_OF(defs)}

/* Terminated by nullptr. */
extern const shoal_kernel_family *const shoal_kernel_families[];

/* Returns the definition for `op`, or nullptr if it has no native kernel. Thread-safe. */
const shoal_kernel_def *shoal_kernel_def_find(const char *op);

#endif
