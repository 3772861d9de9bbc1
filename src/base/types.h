/* The types of TensorFlow that only servers support, in addition to those of <shoal/types.h>. */
#ifndef SHOAL_BASE_TYPES_H
#define SHOAL_BASE_TYPES_H

#include <shoal/types.h>

/* An element is an arbitrary object of TensorFlow's, such as a tensor list. See base/variant.h. */
constexpr shoal_dtype SHOAL_VARIANT = 21;

/* The storage types, which native kernels copy but do not compute with. A type that is narrower
 * than a byte occupies the low bits of one. */
constexpr shoal_dtype SHOAL_QINT8 = 11;
constexpr shoal_dtype SHOAL_QUINT8 = 12;
constexpr shoal_dtype SHOAL_QINT32 = 13;
constexpr shoal_dtype SHOAL_QINT16 = 15;
constexpr shoal_dtype SHOAL_QUINT16 = 16;
constexpr shoal_dtype SHOAL_FLOAT8_E5M2 = 24;
constexpr shoal_dtype SHOAL_FLOAT8_E4M3FN = 25;
constexpr shoal_dtype SHOAL_FLOAT8_E4M3FNUZ = 26;
constexpr shoal_dtype SHOAL_FLOAT8_E4M3B11FNUZ = 27;
constexpr shoal_dtype SHOAL_FLOAT8_E5M2FNUZ = 28;
constexpr shoal_dtype SHOAL_INT4 = 29;
constexpr shoal_dtype SHOAL_UINT4 = 30;
constexpr shoal_dtype SHOAL_INT2 = 31;
constexpr shoal_dtype SHOAL_UINT2 = 32;
constexpr shoal_dtype SHOAL_FLOAT4_E2M1FN = 33;

/* As shoal_dtype_size, which returns 0 for a storage type, but returns the size of those too. */
size_t shoal_dtype_get_stored_size(shoal_dtype dtype);

#endif
