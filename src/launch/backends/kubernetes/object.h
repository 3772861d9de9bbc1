/* Accessors for the JSON of Kubernetes objects. A `path` is keys and array indexes separated by
 * dots, such as "spec.containers.0.image". Every `object` may be nullptr. */
#ifndef SHOAL_LAUNCH_BACKENDS_KUBERNETES_OBJECT_H
#define SHOAL_LAUNCH_BACKENDS_KUBERNETES_OBJECT_H

#include <jansson.h>
#include <stdint.h>

#include "base/error.h"

/* Returns a borrowed reference, or nullptr if there is nothing at `path`. */
json_t *shoal_kubernetes_get(const json_t *object, const char *path);

/* Returns "" if there is no string at `path`. */
const char *shoal_kubernetes_get_string(const json_t *object, const char *path);

bool shoal_kubernetes_has_string(const json_t *object, const char *path, const char *expected);

/* Returns the first element of `array` that has `expected` at `path`, or nullptr. */
json_t *shoal_kubernetes_find(const json_t *array, const char *path, const char *expected);

/* Returns the condition `type` of `object` if its status is `status`, and otherwise nullptr. */
json_t *shoal_kubernetes_find_condition(const json_t *object, const char *type, const char *status);

bool shoal_kubernetes_is_terminating(const json_t *object);

/* Returns a new string with `data` in Base64, as a Secret holds it, or nullptr. */
json_t *shoal_kubernetes_encode_bytes(const void *data, size_t size_bytes);

/* The inverse. The caller frees `*data`, which is followed by a NUL. */
[[nodiscard]] shoal_code shoal_kubernetes_decode_bytes(const char *text, uint8_t **data,
                                                       size_t *size_bytes, shoal_error *error);

#endif
