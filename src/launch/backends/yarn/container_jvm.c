#include "launch/backends/yarn/container_jvm.h"

#include <stdlib.h>
#include <unistd.h>

#include "launch/backends/yarn/bundle.h"

shoal_code shoal_container_jvm_start(shoal_jvm *jvm, uv_loop_t *loop,
                                     const shoal_job_config *config, const char *name,
                                     const shoal_string_list *arguments, shoal_error *error)
{
    const char *hadoop_class_path = getenv("CLASSPATH");
    shoal_string_list class_path = {};
    shoal_string_list_add_format(&class_path, SHOAL_BUNDLE_JAR ":" SHOAL_BUNDLE_CONF ":%s",
                                 hadoop_class_path != nullptr ? hadoop_class_path : "");
    shoal_code code = shoal_string_list_check(&class_path, error);
    if (code == SHOAL_OK) {
        /* A HADOOP_OPTS in this process's environment would be the NodeManager's own. */
        shoal_string_list environment = {.items = config->environment,
                                         .count = config->n_environment};
        shoal_jvm_program program = {.class_path = class_path.items[0],
                                     .options =
                                         shoal_string_list_get_env(&environment, "HADOOP_OPTS"),
                                     .name = name,
                                     .arguments = arguments,
                                     .stderr_fd = STDERR_FILENO};
        code = shoal_jvm_start(jvm, loop, &program, error);
    }
    shoal_string_list_free(&class_path);
    return code;
}
