#include "server/checkpoint/slice.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"

/* The length that represents an entire axis, also in keys. */
constexpr int64_t FULL_AXIS = -1;
constexpr int KEY_NUMBER_BYTES_MAX = 10;

/* Sets the range of `axis`. Returns false if it is out of bounds for `full_shape`. */
static bool set_axis(shoal_tensor_slice *slice, uint32_t axis, int64_t start, int64_t length,
                     const shoal_shape *full_shape)
{
    slice->is_full_axis[axis] = length == FULL_AXIS;
    slice->starts[axis] = start;
    slice->shape.dims[axis] = length = length == FULL_AXIS ? full_shape->dims[axis] : length;
    return start >= 0 && length >= 0 && length <= full_shape->dims[axis] - start;
}

static bool consume_number(const char **text, int64_t *out)
{
    if (!isdigit((unsigned char)**text)) {
        return false;
    }
    char *end;
    errno = 0;
    *out = strtoll(*text, &end, 10);
    *text = end;
    return errno == 0;
}

static bool consume_character(const char **text, char character)
{
    bool found = **text == character;
    *text += found;
    return found;
}

static bool parse_slice_spec(const char *text, const char *end, shoal_shape *full_shape,
                             shoal_tensor_slice *out)
{
    *full_shape = (shoal_shape){};
    for (const char *last_space = strrchr(text, ' '); last_space && text <= last_space;) {
        int64_t dim;
        if (!consume_number(&text, &dim) || !consume_character(&text, ' ') ||
            shoal_shape_append(full_shape, dim, nullptr) != SHOAL_OK) {
            return false;
        }
    }

    *out = (shoal_tensor_slice){.shape.rank = full_shape->rank};
    for (uint32_t axis = 0; axis < full_shape->rank; axis++) {
        int64_t start = 0;
        int64_t length = FULL_AXIS;
        if (axis > 0 && !consume_character(&text, ':')) {
            return false;
        }
        bool is_parsed = consume_character(&text, '-') ||
                         (consume_number(&text, &start) && consume_character(&text, ',') &&
                          consume_number(&text, &length));
        if (!is_parsed || !set_axis(out, axis, start, length, full_shape)) {
            return false;
        }
    }
    return text == end;
}

shoal_code shoal_tensor_slice_parse(shoal_string text, shoal_shape *full_shape,
                                    shoal_tensor_slice *out, shoal_error *error)
{
    if (!parse_slice_spec(text.data, text.data + text.size_bytes, full_shape, out)) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "\"%s\" is not a shape and a slice within it, such as \"64 8 32,32:-\"",
                          text.data);
    }
    size_t count;
    return shoal_shape_count_elements(full_shape, &count, error);
}

bool shoal_tensor_slice_from_proto(const Shoal__Tf__TensorSliceProto *proto,
                                   const shoal_shape *full_shape, shoal_tensor_slice *out)
{
    if (proto->n_extent != full_shape->rank) {
        return false;
    }
    out->shape.rank = full_shape->rank;
    for (uint32_t axis = 0; axis < full_shape->rank; axis++) {
        const Shoal__Tf__TensorSliceProto__Extent *extent = proto->extent[axis];
        int64_t length = extent->has_length_case ? extent->length : FULL_AXIS;
        if (!set_axis(out, axis, extent->start, length, full_shape)) {
            return false;
        }
    }
    return true;
}

void shoal_tensor_slice_to_message(const shoal_tensor_slice *slice, shoal_tensor_slice_message *out)
{
    shoal__tf__tensor_slice_proto__init(&out->proto);
    out->proto.n_extent = slice->shape.rank;
    out->proto.extent = out->pointers;
    for (uint32_t axis = 0; axis < slice->shape.rank; axis++) {
        Shoal__Tf__TensorSliceProto__Extent *extent = out->pointers[axis] = &out->extents[axis];
        shoal__tf__tensor_slice_proto__extent__init(extent);
        if (!slice->is_full_axis[axis]) {
            extent->start = slice->starts[axis];
            extent->has_length_case = SHOAL__TF__TENSOR_SLICE_PROTO__EXTENT__HAS_LENGTH_LENGTH;
            extent->length = slice->shape.dims[axis];
        }
    }
}

/* Writes `value` in TensorFlow's OrderedCode, whose byte order matches numeric order: big-endian
 * two's complement in the fewest bytes n whose low 7n bits hold the value and its sign, with the
 * leading n bits inverted. Returns the end of the output. */
static uint8_t *write_ordered_number(uint8_t *out, int64_t value)
{
    uint64_t magnitude = (uint64_t)(value < 0 ? ~value : value);
    int length = 1;
    while (length < KEY_NUMBER_BYTES_MAX && magnitude >> (7 * length - 1) != 0) {
        length++;
    }
    for (int i = length - 1; i >= 0; i--, value >>= 8) {
        out[i] = (uint8_t)value;
    }
    for (int bit = 0; bit < length; bit++) {
        out[bit / 8] ^= 0x80 >> (bit % 8);
    }
    return out + length;
}

shoal_code shoal_tensor_slice_encode_key(const shoal_tensor_slice *slice, shoal_string name,
                                         shoal_sstable_bytes *out, shoal_error *error)
{
    uint8_t *key = malloc(5 + 2 * (name.size_bytes + SHOAL_RANK_MAX * KEY_NUMBER_BYTES_MAX));
    if (key == nullptr) {
        return shoal_fail_memory(error, "a slice key");
    }

    /* The number 0, followed by `name` with 0x00 and 0xFF escaped, and the terminator 0x00 0x01. */
    uint8_t *next = key;
    *next++ = 0;
    for (size_t i = 0; i < name.size_bytes; i++) {
        uint8_t byte = *next++ = (uint8_t)name.data[i];
        if (byte == 0x00 || byte == 0xFF) {
            *next++ = (uint8_t)~byte;
        }
    }
    *next++ = 0;
    *next++ = 1;

    /* The rank is an unsigned number: a byte count, followed by that many bytes. */
    *next++ = slice->shape.rank > 0;
    if (slice->shape.rank > 0) {
        *next++ = (uint8_t)slice->shape.rank;
    }
    for (uint32_t axis = 0; axis < slice->shape.rank; axis++) {
        next = write_ordered_number(next, slice->starts[axis]);
        next = write_ordered_number(next, slice->is_full_axis[axis] ? FULL_AXIS
                                                                    : slice->shape.dims[axis]);
    }
    *out = (shoal_sstable_bytes){.data = key, .len = (size_t)(next - key)};
    return SHOAL_OK;
}

bool shoal_tensor_slice_intersect(const shoal_tensor_slice *a, const shoal_tensor_slice *b,
                                  shoal_tensor_slice *out)
{
    out->shape.rank = a->shape.rank;
    for (uint32_t axis = 0; axis < a->shape.rank; axis++) {
        size_t start = shoal_max(a->starts[axis], b->starts[axis]);
        size_t end =
            shoal_min(a->starts[axis] + a->shape.dims[axis], b->starts[axis] + b->shape.dims[axis]);
        if (start >= end) {
            return false;
        }
        out->starts[axis] = (int64_t)start;
        out->shape.dims[axis] = (int64_t)(end - start);
        out->is_full_axis[axis] = false;
    }
    return true;
}

/* Returns the outermost axis from which the elements of `inner` are contiguous in `outer`. */
static uint32_t find_contiguous_axis(const shoal_tensor_slice *inner,
                                     const shoal_tensor_slice *outer)
{
    uint32_t axis = inner->shape.rank > 0 ? inner->shape.rank - 1 : 0;
    while (axis > 0 && inner->shape.dims[axis] == outer->shape.dims[axis]) {
        axis--;
    }
    return axis;
}

/* Converts the flat `index` of an element of `inner` to its flat index in `outer`. */
static size_t map_flat_index(const shoal_tensor_slice *inner, size_t index,
                             const shoal_tensor_slice *outer)
{
    size_t result = 0;
    size_t stride = 1;
    for (uint32_t axis = inner->shape.rank; axis-- > 0;) {
        size_t length = (size_t)inner->shape.dims[axis];
        result += stride * (index % length + (size_t)(inner->starts[axis] - outer->starts[axis]));
        stride *= (size_t)outer->shape.dims[axis];
        index /= length;
    }
    return result;
}

bool shoal_tensor_slice_is_contiguous(const shoal_tensor_slice *inner,
                                      const shoal_tensor_slice *outer, size_t *first)
{
    shoal_tensor_slice intersection;
    if (!shoal_tensor_slice_intersect(inner, outer, &intersection) ||
        !shoal_shape_equal(&intersection.shape, &inner->shape)) {
        return false;
    }
    *first = map_flat_index(inner, 0, outer);
    return shoal_shape_multiply_dims(&inner->shape, 0, find_contiguous_axis(inner, outer)) == 1;
}

void shoal_tensor_slice_copy(const shoal_tensor *source, const shoal_tensor_slice *from,
                             shoal_tensor *target, const shoal_tensor_slice *to)
{
    shoal_tensor_slice intersection;
    if (!shoal_tensor_slice_intersect(from, to, &intersection)) {
        return;
    }
    uint32_t axis = (uint32_t)shoal_max(find_contiguous_axis(&intersection, from),
                                        find_contiguous_axis(&intersection, to));
    size_t run_length =
        shoal_shape_multiply_dims(&intersection.shape, axis, intersection.shape.rank);
    size_t count = shoal_shape_multiply_dims(&intersection.shape, 0, intersection.shape.rank);
    size_t element_bytes = shoal_element_size(target->dtype);

    for (size_t index = 0; index < count; index += run_length) {
        void *copy =
            (char *)target->data + map_flat_index(&intersection, index, to) * element_bytes;
        memcpy(copy,
               (const char *)source->data +
                   map_flat_index(&intersection, index, from) * element_bytes,
               run_length * element_bytes);
        for (size_t i = 0; shoal_dtype_is_object(target->dtype) && i < run_length; i++) {
            shoal_object_retain(((shoal_object **)copy)[i]);
        }
    }
}
