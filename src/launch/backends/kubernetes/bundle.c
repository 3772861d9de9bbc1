#include "launch/backends/kubernetes/bundle.h"

#include <errno.h>
#include <fcntl.h>
#include <fts.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file.h"
#include "launch/backends/kubernetes/manifest.h"
#include "launch/job/staging.h"

#define WORKING_DIRECTORY SHOAL_KUBERNETES_SCRATCH_DIRECTORY "/work"

typedef Shoal__KubernetesBundle__File bundled_file;

/* ---- Packing ---- */

typedef struct bundle_builder {
    shoal_kubernetes_bundle bundle;
    size_t file_bytes; /* The paths and contents so far. */
} bundle_builder;

static shoal_code fail_too_large(const char *culprit, shoal_error *error)
{
    return shoal_fail(error, SHOAL_RESOURCE_EXHAUSTED,
                      "with %s, the job's files, arguments and variables exceed the %zu KiB that a "
                      "Secret holds; put large files in the image or on a volume",
                      culprit, SHOAL_KUBERNETES_SECRET_BYTES_MAX / SHOAL_KIB);
}

/* Adds `entry`, which is `source` or is inside it. */
static shoal_code add_entry(bundle_builder *self, const shoal_staged_file *source, bool is_archive,
                            const FTSENT *entry, shoal_error *error)
{
    bool is_file = entry->fts_info == FTS_F;
    if (!is_file && (entry->fts_info != FTS_D || is_archive)) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "cannot ship %s: %s", entry->fts_path,
                          entry->fts_errno != 0 ? strerror(entry->fts_errno)
                                                : "not a regular file");
    }
    const char *relative_path = entry->fts_path + strlen(source->path);
    self->file_bytes += strlen(relative_path) + (is_file ? (size_t)entry->fts_statp->st_size : 0);
    if (self->file_bytes > SHOAL_KUBERNETES_SECRET_BYTES_MAX) {
        return fail_too_large(entry->fts_path, error);
    }
    shoal_kubernetes_bundle *bundle = &self->bundle;
    bundled_file **files = reallocarray(bundle->files, bundle->n_files + 1, sizeof *files);
    bundle->files = files != nullptr ? files : bundle->files;
    bundled_file *file = files != nullptr ? malloc(sizeof *file) : nullptr;
    if (file == nullptr) {
        return shoal_fail_memory(error, "the job's files");
    }
    files[bundle->n_files++] = file;
    shoal__kubernetes_bundle__file__init(file);
    file->mode = entry->fts_statp->st_mode;
    file->archive_name = strdup(is_archive ? basename(source->path) : "");
    if (asprintf(&file->path, "%s%s", source->name, relative_path) < 0) {
        file->path = nullptr;
    }
    if (file->path == nullptr || file->archive_name == nullptr) {
        return shoal_fail_memory(error, "the job's files");
    }
    return is_file
               ? shoal_file_read_all(AT_FDCWD, entry->fts_path, SHOAL_KUBERNETES_SECRET_BYTES_MAX,
                                     &file->data.data, &file->data.len, error)
               : SHOAL_OK;
}

/* Adds the value `text` of --file or --archive. Symbolic links are followed. */
static shoal_code add_tree(bundle_builder *self, const char *text, bool is_archive,
                           shoal_error *error)
{
    shoal_staged_file source;
    SHOAL_TRY(shoal_staged_file_parse(text, &source, error));
    FTS *walk = fts_open((char *[]){source.path, nullptr}, FTS_LOGICAL | FTS_NOCHDIR, nullptr);
    if (walk == nullptr) {
        return shoal_fail_errno(error, errno, "cannot read %s", source.path);
    }
    shoal_code code = SHOAL_OK;
    for (const FTSENT *entry; code == SHOAL_OK && (entry = fts_read(walk)) != nullptr;) {
        code = entry->fts_info != FTS_DP ? add_entry(self, &source, is_archive, entry, error)
                                         : SHOAL_OK;
    }
    fts_close(walk);
    return code;
}

static shoal_code serialize_bundle(bundle_builder *self, ProtobufCBinaryData *out,
                                   shoal_error *error)
{
    const shoal_job_config *config = self->bundle.config;
    for (size_t i = 0; i < config->n_files; i++) {
        SHOAL_TRY(add_tree(self, config->files[i], false, error));
    }
    for (size_t i = 0; i < config->n_archives; i++) {
        SHOAL_TRY(add_tree(self, config->archives[i], true, error));
    }
    size_t size_bytes = shoal__kubernetes_bundle__get_packed_size(&self->bundle);
    if (size_bytes > SHOAL_KUBERNETES_SECRET_BYTES_MAX) {
        return fail_too_large("its configuration", error);
    }
    uint8_t *data = self->bundle.pod_template != nullptr ? malloc(size_bytes) : nullptr;
    if (data == nullptr) {
        return shoal_fail_memory(error, "the job's Secret");
    }
    *out = (ProtobufCBinaryData){shoal__kubernetes_bundle__pack(&self->bundle, data), data};
    return SHOAL_OK;
}

shoal_code shoal_kubernetes_bundle_pack(const shoal_job_config *config, const char *secret,
                                        const json_t *pod_template, ProtobufCBinaryData *out,
                                        shoal_error *error)
{
    bundle_builder self = {.bundle = SHOAL__KUBERNETES_BUNDLE__INIT};
    self.bundle.config = (shoal_job_config *)config;
    self.bundle.secret = (char *)secret;
    self.bundle.pod_template = json_dumps(pod_template, JSON_COMPACT);
    shoal_code code = serialize_bundle(&self, out, error);
    for (size_t i = 0; i < self.bundle.n_files; i++) {
        bundled_file *file = self.bundle.files[i];
        free(file->path);
        free(file->archive_name);
        free(file->data.data);
        free(file);
    }
    free(self.bundle.files);
    free(self.bundle.pod_template);
    return code;
}

/* ---- Unpacking ---- */

shoal_code shoal_kubernetes_bundle_read(shoal_kubernetes_bundle **out, shoal_error *error)
{
    /* The kubelet makes each key a symbolic link. */
    char path[PATH_MAX];
    if (realpath(SHOAL_KUBERNETES_BUNDLE_DIRECTORY "/" SHOAL_KUBERNETES_BUNDLE_KEY, path) ==
        nullptr) {
        return shoal_fail_errno(error, errno, "cannot find the job's Secret in %s",
                                SHOAL_KUBERNETES_BUNDLE_DIRECTORY);
    }
    uint8_t *data;
    size_t size_bytes;
    SHOAL_TRY(shoal_file_read_all(AT_FDCWD, path, SHOAL_KUBERNETES_SECRET_BYTES_MAX, &data,
                                  &size_bytes, error));
    shoal_kubernetes_bundle *bundle = shoal__kubernetes_bundle__unpack(nullptr, size_bytes, data);
    free(data);
    if (bundle == nullptr || bundle->config == nullptr || bundle->config->n_roles == 0 ||
        bundle->config->n_roles > SHOAL_ROLES_MAX) {
        shoal_kubernetes_bundle_free(bundle);
        return shoal_fail(error, SHOAL_DATA_LOSS, "cannot parse the job's Secret (%zu bytes)",
                          size_bytes);
    }
    *out = bundle;
    return SHOAL_OK;
}

void shoal_kubernetes_bundle_free(shoal_kubernetes_bundle *bundle)
{
    shoal__kubernetes_bundle__free_unpacked(bundle, nullptr);
}

static shoal_code unpack_file(const bundled_file *file, shoal_error *error)
{
    if (S_ISDIR(file->mode)) {
        return shoal_make_directories(file->path, SHOAL_JOB_DIRECTORY_MODE, error);
    }
    if (file->archive_name[0] == '\0') {
        return shoal_file_replace_with_bytes(AT_FDCWD, file->path, file->mode & ACCESSPERMS,
                                             file->data.data, file->data.len, error);
    }
    char archive[PATH_MAX];
    char target[PATH_MAX];
    snprintf(archive, sizeof archive, SHOAL_KUBERNETES_SCRATCH_DIRECTORY "/archive-%s",
             file->archive_name);
    snprintf(target, sizeof target, WORKING_DIRECTORY "/%s", file->path);
    SHOAL_TRY(shoal_file_replace_with_bytes(AT_FDCWD, archive, 0600, file->data.data,
                                            file->data.len, error));
    return shoal_staging_unpack_archive(archive, target, error);
}

shoal_code shoal_kubernetes_bundle_unpack(const shoal_kubernetes_bundle *bundle, shoal_error *error)
{
    if (bundle->n_files == 0) {
        return SHOAL_OK;
    }
    SHOAL_TRY(shoal_make_directories(WORKING_DIRECTORY, SHOAL_JOB_DIRECTORY_MODE, error));
    if (chdir(WORKING_DIRECTORY) != 0 || setenv("PWD", WORKING_DIRECTORY, true) != 0) {
        return shoal_fail_errno(error, errno, "cannot change to " WORKING_DIRECTORY);
    }
    for (size_t i = 0; i < bundle->n_files; i++) {
        SHOAL_TRY(unpack_file(bundle->files[i], error));
    }
    return SHOAL_OK;
}
