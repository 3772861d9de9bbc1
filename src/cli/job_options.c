#include "cli/job_options.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/limits.h"
#include "base/user.h"
#include "cli/option_parsers.h"
#include "cli/suggest.h"
#include "launch/backends/registry.h"
#include "server/core/address_allowlist.h"

#define FIELD(name) offsetof(shoal_job_settings, name)

static shoal_code parse_workers(const char *text, void *field, shoal_error *error)
{
    shoal_string_list_add_format(field, "worker=%s", text);
    return shoal_string_list_check(field, error);
}

/* Sets `*out` to the entry of the null-terminated `choices` that equals `text`, ignoring case.
 * `kind` names the value in the error message. */
static shoal_code parse_choice(const char *text, const char *const *choices, const char *kind,
                               const char **out, shoal_error *error)
{
    shoal_suggestion suggestion = {.input = text};
    for (; *choices != nullptr; choices++) {
        if (strcasecmp(text, *choices) == 0) {
            *out = *choices;
            return SHOAL_OK;
        }
        shoal_suggestion_add_candidate(&suggestion, *choices);
    }
    return shoal_suggestion_fail(&suggestion, kind, error);
}

static shoal_code parse_backend(const char *text, void *field, shoal_error *error)
{
    const shoal_backend *match = shoal_backend_find(text);
    if (match != nullptr && !match->is_implicit) {
        *(const char **)field = match->name;
        return SHOAL_OK;
    }
    shoal_suggestion suggestion = {.input = text};
    for (const shoal_backend *const *backend = shoal_backends; *backend != nullptr; backend++) {
        if (!(*backend)->is_implicit) {
            shoal_suggestion_add_candidate(&suggestion, (*backend)->name);
        }
    }
    return shoal_suggestion_fail(&suggestion, "backend", error);
}

static shoal_code parse_variable(const char *text, void *field, shoal_error *error)
{
    if (text[0] == '=' || text[0] == '\0') {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "'%s' has no variable name", text);
    }
    if (strchr(text, '=') != nullptr) {
        shoal_string_list_set_env(field, "%s", text);
        return shoal_string_list_check(field, error);
    }
    const char *value = getenv(text);
    if (value == nullptr) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT,
                          "%s is not set in this environment; write %s=VALUE", text, text);
    }
    shoal_string_list_set_env(field, "%s=%s", text, value);
    return shoal_string_list_check(field, error);
}

static shoal_code parse_timeout(const char *text, void *field, shoal_error *error)
{
    SHOAL_TRY(shoal_option_parse_duration(text, field, error));
    return *(uint64_t *)field > 0
               ? SHOAL_OK
               : shoal_fail(error, SHOAL_INVALID_ARGUMENT, "a timeout must be at least 1ms");
}

/* Parses a flag into a protobuf_c_boolean, which is an int rather than a bool. */
static shoal_code parse_config_flag(const char *, void *field, shoal_error *)
{
    *(protobuf_c_boolean *)field = true;
    return SHOAL_OK;
}

static shoal_code add_serve_argument(const char *option, const char *text,
                                     shoal_string_list *arguments, shoal_error *error)
{
    SHOAL_TRY(shoal_option_parse_string(text, &text, error));
    shoal_string_list_add_format(arguments, "%s=%s", option, text);
    return shoal_string_list_check(arguments, error);
}

static shoal_code parse_replicas(const char *text, void *field, shoal_error *error)
{
    SHOAL_TRY(shoal_option_parse_count(text, field, error));
    uint32_t count = *(uint32_t *)field;
    return count >= 1 && count <= SHOAL_REPLICAS_MAX
               ? SHOAL_OK
               : shoal_fail(error, SHOAL_INVALID_ARGUMENT, "expected 1 to %u, not %s",
                            SHOAL_REPLICAS_MAX, text);
}

static shoal_code parse_engine(const char *text, void *field, shoal_error *error)
{
    static const char *const names[] = {"auto", "native", "tensorflow", nullptr};
    SHOAL_TRY(parse_choice(text, names, "engine", &text, error));
    return add_serve_argument("--engine", text, field, error);
}

static shoal_code parse_libtensorflow(const char *text, void *field, shoal_error *error)
{
    return add_serve_argument("--libtensorflow", text, field, error);
}

static shoal_code parse_allow(const char *text, void *field, shoal_error *error)
{
    /* Validated here, so that an error is reported before any server starts. */
    shoal_address_allowlist allowlist;
    shoal_code code = shoal_address_allowlist_init(&allowlist, &(shoal_cluster){}, &text, 1, error);
    shoal_address_allowlist_clear(&allowlist);
    SHOAL_TRY(code);
    return add_serve_argument("--allow", text, field, error);
}

static shoal_code parse_allow_user(const char *text, void *field, shoal_error *error)
{
    uid_t uid;
    SHOAL_TRY(shoal_user_parse(text, &uid, error));
    return add_serve_argument("--allow-user", text, field, error);
}

static shoal_code parse_allow_dir(const char *text, void *field, shoal_error *error)
{
    return add_serve_argument("--allow-dir", text, field, error);
}

/* clang-format off */
const shoal_option shoal_program_options[] = {
    {"-n", "N|MIN:MAX", parse_workers, FIELD(roles),
     "The number of workers; 1 by default. With MIN:MAX the job is elastic: it starts MAX if it "
     "can, and continues while it has at least MIN.", nullptr},
    {"--spares", "N", shoal_option_parse_count, FIELD(spare_count),
     "In an elastic job: N more workers, which start with the others and wait to replace a lost "
     "member.", nullptr},
    {"--role", "NAME=N", shoal_option_parse_list, FIELD(roles),
     "N tasks that run PROGRAM. The chief and the workers make up the group.", nullptr},
    {"--detach", nullptr, parse_config_flag, FIELD(config.detach),
     "Print the job's id and return, leaving the job to run.", nullptr},
    {"--no-prefix", nullptr, parse_config_flag, FIELD(config.no_prefix),
     "Show output without the name of its task.", nullptr},
    {"--timeout", "TIME", parse_timeout, FIELD(config.timeout_ms),
     "How long a collective waits for a late member, and the job for its evaluator; 10m by "
     "default.", nullptr},
    {},
};

const shoal_option shoal_job_options[] = {
    {"--serve", "NAME=N", shoal_option_parse_list, FIELD(servers),
     "N tasks that are TensorFlow servers, and are stopped when the others end.", nullptr},
    {"--restarts", "K", shoal_option_parse_count, FIELD(restarts),
     "How many times each task may restart; by default 0 in a fixed job, and 3 in an elastic job "
     "and for servers.", nullptr},
    {"--name", "NAME", shoal_option_parse_string, FIELD(config.name),
     "The job's name; by default its program's.", nullptr},
    {"--dir", "DIR", shoal_option_parse_string, FIELD(directory),
     "The job's directory, for its logs and events; by default a new one in "
     "$XDG_STATE_HOME/shoal.", nullptr},
    {"--env", "NAME=VALUE", parse_variable, FIELD(environment),
     "Set a variable for the tasks. NAME alone forwards its current value.", nullptr},
    {"--on", SHOAL_BACKEND_CHOICES, parse_backend, FIELD(config.backend),
     "Where to run; local by default.", nullptr},
    {"--image", "IMAGE", shoal_option_parse_string, FIELD(config.image),
     "With --on kubernetes: the container image, which holds Shoal and the program.", nullptr},
    {"--listen", "ADDRESS", shoal_option_parse_listen, FIELD(listen),
     "Listen on HOST, HOST:PORT or PORT. Without --on, the tasks then run wherever 'shoal agent' "
     "is started.", nullptr},
    {"--here", "K", shoal_option_parse_count, FIELD(config.local_slots),
     "With --listen: offer K slots on this host too.", nullptr},
    {"--secret-file", "FILE", shoal_option_parse_string, FIELD(secret_file),
     "With --listen: take the secret from FILE, which is created if it is missing; by default from "
     "SHOAL_SECRET, or else a new one.", nullptr},
    {"--encryption", "on|off|always", shoal_option_parse_encryption, FIELD(config.encryption),
     "Whether connections between hosts use TLS; on by default. 'always' also encrypts TCP within "
     "a host.", nullptr},
    {"--memory", "[ROLE=]SIZE", shoal_option_parse_list, FIELD(memory),
     "The memory to request per task, and the limit within which a task server stays.", nullptr},
    {"--cpus", "[ROLE=]N", shoal_option_parse_list, FIELD(cpus),
     "The CPUs to request per task, and the default of OMP_NUM_THREADS.", nullptr},
    {"--gpus", "[ROLE=]N", shoal_option_parse_list, FIELD(gpus), 
     "The GPUs that each task gets for itself, through CUDA_VISIBLE_DEVICES.", nullptr},
    {"--queue", "QUEUE", shoal_option_parse_string, FIELD(config.queue),
     "The YARN queue or Slurm partition.", nullptr},
    {"--submit-option", "OPTION", shoal_option_parse_list, FIELD(submit_options),
     "Pass OPTION to the scheduler, as in --submit-option=--time=2:00:00.", nullptr},
    {"--file", "FILE", shoal_option_parse_list, FIELD(files),
     "Put FILE in the tasks' working directory; FILE#NAME renames it.", nullptr},
    {"--archive", "FILE", shoal_option_parse_list, FIELD(archives),
     "Unpack FILE there, into a directory of the same name; FILE#NAME renames it.", nullptr},
    {"--heartbeat-timeout", "TIME", parse_timeout, FIELD(config.heartbeat_timeout_ms),
     "The time without a heartbeat after which a member or agent is lost; 30s by default.", nullptr},
    {"--driver-timeout", "TIME", shoal_option_parse_duration, FIELD(config.driver_timeout_ms),
     "How long tasks continue without a driver, until 'shoal resume' or the cluster starts another; "
     "5m by default. A local job ends with its driver.", nullptr},
    {"--start-timeout", "TIME", parse_timeout, FIELD(config.start_timeout_ms),
     "How long to wait for slots; 10m by default.", nullptr},
    {"--grace", "TIME", shoal_option_parse_duration, FIELD(config.grace_ms),
     "The time between SIGTERM and SIGKILL; 30s by default.", nullptr},
    {"--log-limit", "SIZE", shoal_option_parse_size, FIELD(config.log_bytes_max),
     "The size limit of each attempt's stdout log, and of its stderr log; 256M by default.", nullptr},
    {"--replicas", "K", parse_replicas, FIELD(replica_count),
     "The copies of each ps task's variables, each on a different task; 2 by default with two or "
     "more --serve ps tasks. Each copy takes the memory of the first.", nullptr},
    {"--engine", "auto|native|tensorflow", parse_engine, FIELD(serve_arguments),
     "The engine that executes the servers' ops. See 'shoal serve' for this and the next four.", nullptr},
    {"--libtensorflow", "FILE", parse_libtensorflow, FIELD(serve_arguments),
     "The TensorFlow library that servers load.", nullptr},
    {"--allow", "CIDR", parse_allow, FIELD(serve_arguments),
     "Hosts outside the job, all of whose users may connect to the servers.", nullptr},
    {"--allow-user", "NAME", parse_allow_user, FIELD(serve_arguments),
     "Another Unix user who may connect to the servers.", nullptr},
    {"--allow-dir", "DIR", parse_allow_dir, FIELD(serve_arguments),
     "Another directory in which servers may keep checkpoints.", nullptr},
    {},
};
/* clang-format on */
