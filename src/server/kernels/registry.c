#include "server/kernels/registry.h"

#include <pthread.h>
#include <string.h>

#include "base/hash_table.h"

extern const shoal_kernel_family shoal_variable_kernels;
extern const shoal_kernel_family shoal_gather_kernels;
extern const shoal_kernel_family shoal_scatter_kernels;
extern const shoal_kernel_family shoal_optimizer_kernels;
extern const shoal_kernel_family shoal_arithmetic_kernels;
extern const shoal_kernel_family shoal_reduction_kernels;
extern const shoal_kernel_family shoal_segment_kernels;
extern const shoal_kernel_family shoal_selection_kernels;
extern const shoal_kernel_family shoal_constant_kernels;
extern const shoal_kernel_family shoal_shape_kernels;
extern const shoal_kernel_family shoal_slice_kernels;
extern const shoal_kernel_family shoal_array_kernels;
extern const shoal_kernel_family shoal_random_kernels;
extern const shoal_kernel_family shoal_checkpoint_kernels;
extern const shoal_kernel_family shoal_table_kernels;
extern const shoal_kernel_family shoal_cluster_checkpoint_kernels;

const shoal_kernel_family *const shoal_kernel_families[] = {
    &shoal_variable_kernels,
    &shoal_gather_kernels,
    &shoal_scatter_kernels,
    &shoal_optimizer_kernels,
    &shoal_arithmetic_kernels,
    &shoal_reduction_kernels,
    &shoal_segment_kernels,
    &shoal_selection_kernels,
    &shoal_constant_kernels,
    &shoal_shape_kernels,
    &shoal_slice_kernels,
    &shoal_array_kernels,
    &shoal_random_kernels,
    &shoal_checkpoint_kernels,
    &shoal_table_kernels,
    &shoal_cluster_checkpoint_kernels,
    nullptr,
};

/* A hash table with linear probing, sized at several slots for each op. */
static const shoal_kernel_def *slots[1024];

static const shoal_kernel_def **find_slot(const char *op)
{
    unsigned hash;
    size_t length = strlen(op);
    HASH_FNV(op, length, hash);
    for (;; hash++) {
        const shoal_kernel_def **slot = &slots[hash % SHOAL_COUNT_OF(slots)];
        if (*slot == nullptr || strcmp((*slot)->op, op) == 0) {
            return slot;
        }
    }
}

static void fill_slots(void)
{
    for (const shoal_kernel_family *const *family = shoal_kernel_families; *family; family++) {
        for (size_t i = 0; i < (*family)->def_count; i++) {
            *find_slot((*family)->defs[i].op) = &(*family)->defs[i];
        }
    }
}

const shoal_kernel_def *shoal_kernel_def_find(const char *op)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, fill_slots);
    return *find_slot(op);
}
