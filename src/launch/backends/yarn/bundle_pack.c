/* The functions of bundle.h that run in the submitting process. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <fts.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "base/text.h"
#include "launch/agent/process.h"
#include "launch/backends/yarn/bundle.h"
#include "launch/job/staging.h"
#include "launch/util/string_list.h"
#include "server/tensorflow/find_library.h"

#define LIBTENSORFLOW_OPTION "--libtensorflow="

typedef struct bundle_builder {
    const char *staging_directory;
    shoal_string_list files;
    shoal_string_list archives;
    shoal_string_list serve_arguments;
} bundle_builder;

/* Detects the archive's format from its contents. YARN selects the format by extension, and the
 * user's file may have any name. */
static shoal_code detect_archive_extension(const char *path, const char **out, shoal_error *error)
{
    static const struct {
        size_t offset;
        const char *magic;
        const char *extension;
    } formats[] = {{257, "ustar", ".tar"}, {0, "\x1f\x8b", ".tar.gz"}, {0, "PK", ".zip"}};

    char head[512] = "";
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    shoal_code code = fd >= 0 && read(fd, head, sizeof head) >= 0
                          ? SHOAL_OK
                          : shoal_fail_errno(error, errno, "--archive: cannot read %s", path);
    if (fd >= 0) {
        close(fd);
    }
    SHOAL_TRY(code);
    for (size_t i = 0; i < SHOAL_COUNT_OF(formats); i++) {
        if (memcmp(head + formats[i].offset, formats[i].magic, strlen(formats[i].magic)) == 0) {
            *out = formats[i].extension;
            return SHOAL_OK;
        }
    }
    return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                      "--archive: %s is not in a format that YARN unpacks (tar, tar.gz or zip)",
                      path);
}

/* Returns whether the first component of `path` is the name of one of the `count` "PATH#NAME"
 * entries in `specs`. */
static bool starts_with_staged_name(const char *path, char *const *specs, size_t count)
{
    size_t length = strcspn(path, "/");
    for (size_t i = 0; i < count; i++) {
        shoal_staged_file staged_file;
        if (shoal_staged_file_parse(specs[i], &staged_file, nullptr) == SHOAL_OK &&
            strlen(staged_file.name) == length && strncmp(staged_file.name, path, length) == 0) {
            return true;
        }
    }
    return false;
}

static shoal_code check_program(const shoal_job_config *config, shoal_error *error)
{
    const char *program = config->n_program > 0 ? config->program[0] : "";
    const char *path = shoal_skip_prefix(program, "./");
    if (program[0] == '/' || strchr(program, '/') == nullptr ||
        starts_with_staged_name(path, config->files, config->n_files) ||
        starts_with_staged_name(path, config->archives, config->n_archives)) {
        return SHOAL_OK;
    }
    return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                      "on YARN tasks start in an empty directory, which lacks %s; ship it with "
                      "--file or --archive",
                      program);
}

shoal_code shoal_bundle_check(const shoal_job_config *config, shoal_error *error)
{
    for (size_t i = 0; i < config->n_archives; i++) {
        shoal_staged_file archive;
        const char *extension;
        SHOAL_TRY(shoal_staged_file_parse(config->archives[i], &archive, error));
        SHOAL_TRY(detect_archive_extension(archive.path, &extension, error));
    }
    return check_program(config, error);
}

/* Links `target` into the bundle as `directory`/`name`. If that name exists, the first link is
 * kept. */
static shoal_code add_link(const bundle_builder *self, const char *target, const char *directory,
                           const char *name, shoal_error *error)
{
    char real[PATH_MAX];
    if (realpath(target, real) == nullptr) {
        return shoal_fail_errno(error, errno, "cannot ship %s", target);
    }
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", self->staging_directory, directory);
    SHOAL_TRY(shoal_make_directories(path, SHOAL_JOB_DIRECTORY_MODE, error));
    snprintf(path, sizeof path, "%s/%s/%s", self->staging_directory, directory, name);
    return symlink(real, path) == 0 || errno == EEXIST
               ? SHOAL_OK
               : shoal_fail_errno(error, errno, "cannot create %s", path);
}

/* Links into `directory` the files that match `pattern` in the directory `relative`, which is
 * relative to the one that contains `file`. */
static shoal_code add_matching_files(const bundle_builder *self, const char *file,
                                     const char *relative, const char *pattern,
                                     const char *directory, shoal_error *error)
{
    int length = (int)(basename(file) - file);
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%.*s%s", length, file, relative);
    DIR *entries = opendir(path);
    if (entries == nullptr) {
        return SHOAL_OK;
    }
    shoal_code code = SHOAL_OK;
    for (const struct dirent *entry; code == SHOAL_OK && (entry = readdir(entries)) != nullptr;) {
        if (fnmatch(pattern, entry->d_name, 0) == 0) {
            snprintf(path, sizeof path, "%.*s%s/%s", length, file, relative, entry->d_name);
            code = add_link(self, path, directory, entry->d_name, error);
        }
    }
    closedir(entries);
    return code;
}

/* A dl_iterate_phdr callback that collects library paths. Skips glibc, which must match the node's
 * dynamic loader. */
static int collect_library(struct dl_phdr_info *info, size_t, void *paths)
{
    const char *glibc = "@(ld*|lib@(c|m|dl|rt|pthread|resolv|util)).so*";
    if (strchr(info->dlpi_name, '/') != nullptr &&
        fnmatch(glibc, basename(info->dlpi_name), FNM_EXTMATCH) != 0) {
        shoal_string_list_add(paths, info->dlpi_name);
    }
    return 0;
}

static shoal_code add_command(const bundle_builder *self, shoal_error *error)
{
    const char *command = shoal_get_executable_path();
    SHOAL_TRY(add_link(self, command, SHOAL_BUNDLE_BIN, "shoal", error));

    /* libshoal, for the user's program: its directory in an installation, and in a build tree. */
    const char *const library_directories[] = {SHOAL_LIBRARY_FROM_COMMAND, ".."};
    for (size_t i = 0; i < SHOAL_COUNT_OF(library_directories); i++) {
        SHOAL_TRY(add_matching_files(self, command, library_directories[i], SHOAL_LIBRARY_NAME,
                                     SHOAL_BUNDLE_LIB, error));
    }

    shoal_string_list libraries = {};
    dl_iterate_phdr(collect_library, &libraries);
    shoal_code code = shoal_string_list_check(&libraries, error);
    for (size_t i = 0; i < libraries.count && code == SHOAL_OK; i++) {
        const char *path = libraries.items[i];
        code = add_link(self, path, SHOAL_BUNDLE_LIB, basename(path), error);
    }
    shoal_string_list_free(&libraries);
    return code;
}

static shoal_code add_user_files(bundle_builder *self, const shoal_job_config *config,
                                 shoal_error *error)
{
    shoal_staged_file staged_file;
    for (size_t i = 0; i < config->n_files; i++) {
        SHOAL_TRY(shoal_staged_file_parse(config->files[i], &staged_file, error));
        SHOAL_TRY(add_link(self, staged_file.path, SHOAL_BUNDLE_FILES, staged_file.name, error));
        shoal_string_list_add(&self->files, staged_file.name);
    }
    for (size_t i = 0; i < config->n_archives; i++) {
        const char *extension = "";
        SHOAL_TRY(shoal_staged_file_parse(config->archives[i], &staged_file, error));
        SHOAL_TRY(detect_archive_extension(staged_file.path, &extension, error));
        char name[NAME_MAX];
        snprintf(name, sizeof name, SHOAL_BUNDLE_ARCHIVE "%s", i, extension);
        SHOAL_TRY(add_link(self, staged_file.path, ".", name, error));
        shoal_string_list_add(&self->archives, staged_file.name);
    }
    SHOAL_TRY(shoal_string_list_check(&self->files, error));
    return shoal_string_list_check(&self->archives, error);
}

/* Bundles libtensorflow if it is found on this host. Otherwise its path is passed on for the
 * servers to resolve on their nodes. */
static shoal_code add_libtensorflow(bundle_builder *self, const shoal_job_config *config,
                                    shoal_error *error)
{
    const char *configured = nullptr;
    for (size_t i = 0; i < config->n_roles; i++) {
        configured = config->roles[i]->serve ? getenv("SHOAL_LIBTENSORFLOW") : configured;
    }
    for (size_t i = 0; i < config->n_serve_arguments; i++) {
        const char *argument = config->serve_arguments[i];
        if (shoal_starts_with(argument, LIBTENSORFLOW_OPTION)) {
            configured = argument + strlen(LIBTENSORFLOW_OPTION);
        } else {
            shoal_string_list_add(&self->serve_arguments, argument);
        }
    }

    char path[PATH_MAX];
    bool is_configured = configured != nullptr && configured[0] != '\0';
    if (is_configured && shoal_libtensorflow_find(configured, path, nullptr) == SHOAL_OK) {
        SHOAL_TRY(add_link(self, path, SHOAL_BUNDLE_TENSORFLOW, SHOAL_BUNDLE_LIBTENSORFLOW, error));
        SHOAL_TRY(add_matching_files(self, path, ".", "libtensorflow*.so*", SHOAL_BUNDLE_TENSORFLOW,
                                     error));
    } else if (is_configured) {
        shoal_string_list_add_format(&self->serve_arguments, LIBTENSORFLOW_OPTION "%s", configured);
    }
    return shoal_string_list_check(&self->serve_arguments, error);
}

static shoal_code add_config(const bundle_builder *self, const shoal_job_config *config,
                             shoal_error *error)
{
    shoal_job_config shipped = *config;
    shipped.files = self->files.items;
    shipped.archives = self->archives.items;
    shipped.serve_arguments = self->serve_arguments.items;
    shipped.n_serve_arguments = self->serve_arguments.count;
    ProtobufCBinaryData packed;
    SHOAL_TRY(shoal_job_config_pack(&shipped, &packed, error));

    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/" SHOAL_BUNDLE_CONFIG, self->staging_directory);
    FILE *file = fopen(path, "wbe");
    bool written = file != nullptr && fwrite(packed.data, packed.len, 1, file) == 1;
    written &= file != nullptr && fclose(file) == 0;
    shoal_code code = written ? SHOAL_OK : shoal_fail_errno(error, errno, "cannot write %s", path);
    free(packed.data);
    return code;
}

static shoal_code fill_bundle(bundle_builder *self, const shoal_job_config *config,
                              const shoal_job_record *job, const char *jar, shoal_error *error)
{
    char secret[PATH_MAX];
    shoal_job_record_get_path(job, SHOAL_SECRET_FILE, secret);
    SHOAL_TRY(add_command(self, error));
    SHOAL_TRY(add_link(self, jar, ".", SHOAL_BUNDLE_JAR, error));
    SHOAL_TRY(add_link(self, secret, ".", SHOAL_BUNDLE_SECRET, error));
    SHOAL_TRY(add_user_files(self, config, error));
    SHOAL_TRY(add_libtensorflow(self, config, error));
    return add_config(self, config, error);
}

shoal_code shoal_bundle_pack(const shoal_job_config *config, const shoal_job_record *job,
                             const char *jar, char staging_directory[PATH_MAX], shoal_error *error)
{
    snprintf(staging_directory, PATH_MAX, "%s/upload-%s", job->directory, job->id);
    bundle_builder self = {.staging_directory = staging_directory};
    shoal_code code = fill_bundle(&self, config, job, jar, error);
    shoal_string_list_free(&self.files);
    shoal_string_list_free(&self.archives);
    shoal_string_list_free(&self.serve_arguments);
    return code;
}

void shoal_bundle_remove(const char *staging_directory)
{
    FTS *walk = fts_open((char *[]){(char *)staging_directory, nullptr}, FTS_PHYSICAL | FTS_NOCHDIR,
                         nullptr);
    if (walk != nullptr) {
        for (const FTSENT *entry; (entry = fts_read(walk)) != nullptr;) {
            if (entry->fts_info != FTS_D) {
                remove(entry->fts_path);
            }
        }
        fts_close(walk);
    }
}
