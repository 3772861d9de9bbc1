/* Rectangular slices of tensors. Each shard of a partitioned variable is saved and restored as a
 * slice. */
#ifndef SHOAL_SERVER_CHECKPOINT_SLICE_H
#define SHOAL_SERVER_CHECKPOINT_SLICE_H

#include "base/tensor.h"
#include "proto/bundle.pb-c.h"
#include "server/checkpoint/sstable.h"

typedef struct shoal_tensor_slice {
    shoal_shape shape; /* The length along each axis. */
    int64_t starts[SHOAL_RANK_MAX];
    bool is_full_axis[SHOAL_RANK_MAX]; /* The axis was given as "-", which keys encode differently.
                                        */
} shoal_tensor_slice;

/* A TensorSliceProto together with the storage that it points to. */
typedef struct shoal_tensor_slice_message {
    Shoal__Tf__TensorSliceProto proto;
    Shoal__Tf__TensorSliceProto__Extent extents[SHOAL_RANK_MAX];
    Shoal__Tf__TensorSliceProto__Extent *pointers[SHOAL_RANK_MAX];
} shoal_tensor_slice_message;

/* Parses a slice specification such as "64 8 32,32:-": the dimensions of the full tensor, followed
 * by "start,length" for each axis, or "-" for an entire axis. */
[[nodiscard]] shoal_code shoal_tensor_slice_parse(shoal_string text, shoal_shape *full_shape,
                                                  shoal_tensor_slice *out, shoal_error *error);

/* Returns the slice of `row_count` rows from `first_row` of a tensor of `full_shape`, whose rank is
 * at least 1. */
static inline shoal_tensor_slice shoal_tensor_slice_from_rows(const shoal_shape *full_shape,
                                                              int64_t first_row, int64_t row_count)
{
    shoal_tensor_slice slice = {.shape = *full_shape, .starts = {first_row}};
    slice.shape.dims[0] = row_count;
    return slice;
}

/* Returns false if `proto` is out of bounds for `full_shape`. */
bool shoal_tensor_slice_from_proto(const Shoal__Tf__TensorSliceProto *proto,
                                   const shoal_shape *full_shape, shoal_tensor_slice *out);
void shoal_tensor_slice_to_message(const shoal_tensor_slice *slice,
                                   shoal_tensor_slice_message *out);

/* Encodes the index key of `slice` of the tensor `name`. The caller frees `out->data`. */
[[nodiscard]] shoal_code shoal_tensor_slice_encode_key(const shoal_tensor_slice *slice,
                                                       shoal_string name, shoal_sstable_bytes *out,
                                                       shoal_error *error);

/* Sets `out` to the intersection of two slices of one tensor. Returns false if it is empty. */
bool shoal_tensor_slice_intersect(const shoal_tensor_slice *a, const shoal_tensor_slice *b,
                                  shoal_tensor_slice *out);

/* Whether `inner` is a contiguous range of the elements of `outer`. If so, `*first` is the index in
 * `outer` at which it starts. */
bool shoal_tensor_slice_is_contiguous(const shoal_tensor_slice *inner,
                                      const shoal_tensor_slice *outer, size_t *first);

/* Copies the intersection of the slices `from` and `to` from `source` to `target`, which hold their
 * elements. Strings are shared by reference, and the overwritten strings must be empty. */
void shoal_tensor_slice_copy(const shoal_tensor *source, const shoal_tensor_slice *from,
                             shoal_tensor *target, const shoal_tensor_slice *to);

#endif
