#include "rpc/codec/device_name.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/macros.h"

/* Returns the text after `label` in `name`, or nullptr if the component is absent or is "*". */
static const char *find_component(const char *name, const char *label)
{
    const char *component = strstr(name, label);
    return component == nullptr || component[strlen(label)] == '*' ? nullptr
                                                                   : component + strlen(label);
}

void shoal_device_name_parse(const char *name, shoal_device_name *out)
{
    const char *job = find_component(name, "/job:");
    size_t job_bytes = 0;
    if (job != nullptr) {
        job_bytes = shoal_min(strcspn(job, "/"), SHOAL_TF_JOB_NAME_BYTES_MAX);
        memcpy(out->job, job, job_bytes);
    }
    out->job[job_bytes] = '\0';
    const char *task = find_component(name, "/task:");
    out->task = task != nullptr ? (int32_t)strtol(task, nullptr, 10) : -1;
}

void shoal_device_name_format(const shoal_device_name *device, char name[SHOAL_DEVICE_NAME_BYTES])
{
    snprintf(name, SHOAL_DEVICE_NAME_BYTES, "/job:%s/replica:0/task:%d/device:CPU:0", device->job,
             device->task);
}

bool shoal_device_name_is_remote(const char *name, const shoal_device_name *self)
{
    shoal_device_name device;
    shoal_device_name_parse(name, &device);
    return (device.job[0] != '\0' && strcmp(device.job, self->job) != 0) ||
           (device.task >= 0 && device.task != self->task);
}
