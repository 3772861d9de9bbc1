/* Runs dev.shoal.yarn.Client on the submitting host, using the Hadoop installation there. */
#ifndef SHOAL_LAUNCH_BACKENDS_YARN_CLIENT_H
#define SHOAL_LAUNCH_BACKENDS_YARN_CLIENT_H

#include <limits.h>

#include "launch/util/string_list.h"

typedef struct shoal_yarn_client {
    char jar[PATH_MAX];
    char *hadoop_class_path; /* Excludes the configuration directory. */
    char *class_path;        /* `jar`, the configuration directory and `hadoop_class_path`. */
    char *jvm_options;       /* Those of the `yarn` command, or nullptr. */
} shoal_yarn_client;

/* Locates the jars and the Hadoop configuration. The caller closes `client`, even on failure. */
[[nodiscard]] shoal_code shoal_yarn_client_open(shoal_yarn_client *client, shoal_error *error);
void shoal_yarn_client_close(shoal_yarn_client *client);

/* Receives each line from the JVM except "error", "stopped", "notice" and "warning". Returns true
 * if the line is the final response. */
typedef bool shoal_yarn_line_handler(void *context, const char *verb, char *rest);

/* Runs the client and blocks until the JVM exits. Fails unless `handler` accepted a response.
 * Unless `signal` is nullptr, the first stop signal makes the JVM roll back its work, and `*signal`
 * is set to that signal or to 0. */
[[nodiscard]] shoal_code shoal_yarn_client_run(const shoal_yarn_client *client,
                                               const shoal_string_list *arguments,
                                               shoal_yarn_line_handler *handler, void *context,
                                               int *signal, shoal_error *error);

#endif
