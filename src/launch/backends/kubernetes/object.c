#include "launch/backends/kubernetes/object.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include <openssl/evp.h>

json_t *shoal_kubernetes_get(const json_t *object, const char *path)
{
    for (;;) {
        size_t length = strcspn(path, ".");
        json_t *child = json_is_array(object) ? json_array_get(object, strtoul(path, nullptr, 10))
                                              : json_object_getn(object, path, length);
        if (child == nullptr || path[length] == '\0') {
            return child;
        }
        object = child;
        path += length + 1;
    }
}

const char *shoal_kubernetes_get_string(const json_t *object, const char *path)
{
    const char *text = json_string_value(shoal_kubernetes_get(object, path));
    return text != nullptr ? text : "";
}

bool shoal_kubernetes_has_string(const json_t *object, const char *path, const char *expected)
{
    return strcmp(shoal_kubernetes_get_string(object, path), expected) == 0;
}

json_t *shoal_kubernetes_find(const json_t *array, const char *path, const char *expected)
{
    for (size_t i = 0; i < json_array_size(array); i++) {
        if (shoal_kubernetes_has_string(json_array_get(array, i), path, expected)) {
            return json_array_get(array, i);
        }
    }
    return nullptr;
}

json_t *shoal_kubernetes_find_condition(const json_t *object, const char *type, const char *status)
{
    json_t *condition =
        shoal_kubernetes_find(shoal_kubernetes_get(object, "status.conditions"), "type", type);
    return shoal_kubernetes_has_string(condition, "status", status) ? condition : nullptr;
}

bool shoal_kubernetes_is_terminating(const json_t *object)
{
    return json_is_string(shoal_kubernetes_get(object, "metadata.deletionTimestamp"));
}

json_t *shoal_kubernetes_encode_bytes(const void *data, size_t size_bytes)
{
    char *text =
        size_bytes <= INT_MAX / 2 ? malloc(4 * shoal_divide_up(size_bytes, 3) + 1) : nullptr;
    if (text == nullptr) {
        return nullptr;
    }
    EVP_EncodeBlock((uint8_t *)text, data, (int)size_bytes);
    json_t *encoded = json_string(text);
    free(text);
    return encoded;
}

shoal_code shoal_kubernetes_decode_bytes(const char *text, uint8_t **data, size_t *size_bytes,
                                         shoal_error *error)
{
    size_t length = strlen(text);
    uint8_t *decoded = malloc(length + 1);
    if (decoded == nullptr) {
        return shoal_fail_memory(error, "a Secret's value");
    }
    int count =
        length <= INT_MAX ? EVP_DecodeBlock(decoded, (const uint8_t *)text, (int)length) : -1;
    if (count < 0) {
        free(decoded);
        return shoal_fail(error, SHOAL_DATA_LOSS, "a Secret's value is not Base64");
    }
    for (; count > 0 && length > 0 && text[length - 1] == '='; length--) {
        count--; /* OpenSSL decodes the padding too. */
    }
    decoded[count] = '\0';
    *data = decoded;
    *size_bytes = (size_t)count;
    return SHOAL_OK;
}
