/* The bundle (proto/kubernetes.proto): a job's configuration, secret, pod template and files. Each
 * pod reads it from a volume, so Kubernetes never interprets an argument or a variable. */
#ifndef SHOAL_LAUNCH_BACKENDS_KUBERNETES_BUNDLE_H
#define SHOAL_LAUNCH_BACKENDS_KUBERNETES_BUNDLE_H

#include <jansson.h>

#include "base/error.h"
#include "launch/job/job_config.h"
#include "proto/kubernetes.pb-c.h"

/* Kubernetes's limit on the data of a Secret. */
constexpr size_t SHOAL_KUBERNETES_SECRET_BYTES_MAX = SHOAL_MIB;

typedef Shoal__KubernetesBundle shoal_kubernetes_bundle;

/* Reads the files and archives of `config`, and serializes the bundle. Fails if it does not fit in
 * a Secret. The caller frees `out->data`. */
[[nodiscard]] shoal_code shoal_kubernetes_bundle_pack(const shoal_job_config *config,
                                                      const char *secret,
                                                      const json_t *pod_template,
                                                      ProtobufCBinaryData *out, shoal_error *error);

/* Reads this pod's bundle. The caller frees `*out` with shoal_kubernetes_bundle_free. */
[[nodiscard]] shoal_code shoal_kubernetes_bundle_read(shoal_kubernetes_bundle **out,
                                                      shoal_error *error);
void shoal_kubernetes_bundle_free(shoal_kubernetes_bundle *bundle);

/* If `bundle` has files, writes them to a new directory and changes to it. */
[[nodiscard]] shoal_code shoal_kubernetes_bundle_unpack(const shoal_kubernetes_bundle *bundle,
                                                        shoal_error *error);

#endif
