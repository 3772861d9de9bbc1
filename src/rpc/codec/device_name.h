/* TensorFlow device names, such as "/job:ps/replica:0/task:1/device:CPU:0". A Shoal task has one
 * device, so the job and the task index identify it. */
#ifndef SHOAL_RPC_CODEC_DEVICE_NAME_H
#define SHOAL_RPC_CODEC_DEVICE_NAME_H

#include <stddef.h>
#include <stdint.h>

constexpr int SHOAL_TF_JOB_NAME_BYTES_MAX = 255;
constexpr size_t SHOAL_DEVICE_NAME_BYTES = SHOAL_TF_JOB_NAME_BYTES_MAX + 64;

typedef struct shoal_device_name {
    char job[SHOAL_TF_JOB_NAME_BYTES_MAX + 1]; /* Empty if unspecified. */
    int32_t task;                              /* Negative if unspecified. */
} shoal_device_name;

/* Parses a full or partial `name`. Ignores components other than the job and the task. */
void shoal_device_name_parse(const char *name, shoal_device_name *out);

/* Writes the full name of the task's CPU device to `name`. */
void shoal_device_name_format(const shoal_device_name *device, char name[SHOAL_DEVICE_NAME_BYTES]);

/* Returns whether `name`, which may be partial, specifies a job or task different from `self`. */
bool shoal_device_name_is_remote(const char *name, const shoal_device_name *self);

#endif
