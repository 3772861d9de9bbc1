/* shoal agent, and the hidden command for the agent of `shoal run --here`. */
#include <stdlib.h>

#include "base/file.h"
#include "cli/option_parsers.h"
#include "launch/agent/agent_main.h"
#include "launch/job/job_record.h"

typedef struct agent_settings {
    shoal_agent_options agent;
    const char *secret_file;
    const char *directory;
} agent_settings;

#define FIELD(name) offsetof(agent_settings, name)

static shoal_code join_job(const agent_settings *settings, shoal_error *error)
{
    char secret[SHOAL_SECRET_BYTES_MAX + 1];
    SHOAL_TRY(settings->secret_file != nullptr
                  ? shoal_secret_read_file(settings->secret_file, secret, error)
                  : shoal_secret_read_environment(secret, error));
    if (settings->directory != nullptr) {
        SHOAL_TRY(shoal_make_directories(settings->directory, SHOAL_JOB_DIRECTORY_MODE, error));
    }
    shoal_agent_options options = settings->agent;
    options.secret = secret;
    return shoal_agent_run(&options, settings->directory, SHOAL_FORWARD_USER_SIGNALS, nullptr,
                           error);
}

static int run_agent(const shoal_command *command, char **arguments)
{
    agent_settings settings = {.agent = {.slot_count = 1,
                                         .encryption = shoal_encryption_read_environment(),
                                         .interface = getenv("SHOAL_INTERFACE"),
                                         .connect_timeout_ms = SHOAL_START_TIMEOUT_MS}};
    shoal_command_parse(command, arguments, &settings);
    settings.agent.driver_address = arguments[0];

    shoal_error error;
    shoal_host_port address;
    if (shoal_host_port_parse(arguments[0], -1, &address, &error) != SHOAL_OK ||
        shoal_encryption_check_environment(&error) != SHOAL_OK) {
        return shoal_command_report_usage_error(command, "%s", error.message);
    }
    if (settings.agent.slot_count == 0 || settings.agent.slot_count > SHOAL_TASKS_MAX) {
        return shoal_command_report_usage_error(command, "-n must be between 1 and %d slots",
                                                SHOAL_TASKS_MAX);
    }
    if (settings.secret_file == nullptr && getenv("SHOAL_SECRET") == nullptr) {
        return shoal_command_report_usage_error(
            command, "the job's secret is required; use --secret-file or set SHOAL_SECRET");
    }
    return join_job(&settings, &error) == SHOAL_OK ? 0 : shoal_command_report_error(&error);
}

static int run_local_agent(const shoal_command *command, char **arguments)
{
    agent_settings settings = {.agent = {.encryption = shoal_encryption_read_environment(),
                                         .connect_timeout_ms = SHOAL_START_TIMEOUT_MS,
                                         .shares_stdin = true}};
    shoal_command_parse(command, arguments, &settings);
    settings.agent.driver_address = arguments[0];
    settings.agent.log_directory = arguments[1];
    shoal_error error;
    return join_job(&settings, &error) == SHOAL_OK ? 0 : shoal_command_report_error(&error);
}

/* clang-format off */
static const shoal_option options[] = {
    {"-n", "K", shoal_option_parse_count, FIELD(agent.slot_count),
     "The number of slots, each of which runs one task; 1 by default.", nullptr},
    {"--secret-file", "FILE", shoal_option_parse_string, FIELD(secret_file),
     "Read the job's secret from FILE, or from stdin for '-'; by default it is SHOAL_SECRET.", nullptr},
    {"--encryption", "on|off|always", shoal_option_parse_encryption, FIELD(agent.encryption),
     "Whether the connection to a driver on another host uses TLS; by default SHOAL_ENCRYPTION, or "
     "else on. 'off' needs a job with encryption off, and 'always' is for a forwarded port.", nullptr},
    {"--role", "NAME", shoal_option_parse_string, FIELD(agent.role), "Run only tasks of this role.", nullptr},
    {"--interface", "NAME|CIDR", shoal_option_parse_string, FIELD(agent.interface),
     "The interface at which other hosts reach this one; by default SHOAL_INTERFACE, or else the address from "
     "which it reaches the driver.", nullptr},
    {"--name", "NAME", shoal_option_parse_string, FIELD(agent.name),
     "The scheduler's name for this agent.", nullptr},
    {"--dir", "DIR", shoal_option_parse_string, FIELD(directory),
     "Keep a copy of the tasks' logs in DIR.", nullptr},
    {"--start-timeout", "TIME", shoal_option_parse_duration, FIELD(agent.connect_timeout_ms),
     "How long to wait for the driver; 10m by default.", nullptr},
    {},
};
/* clang-format on */

const shoal_command shoal_agent_command = {
    .name = "agent",
    .operands = "ADDRESS",
    .operands_min = 1,
    .operands_max = 1,
    .summary = "Offer this host to a job",
    .description = "Offers slots to the job that 'shoal run --listen' started at ADDRESS, and runs "
                   "its tasks until it ends. An agent may start before the job, and may join or "
                   "leave an elastic job at any time. If it loses the driver, it keeps its tasks "
                   "for the job's --driver-timeout.",
    .options = options,
    .examples =
        (const shoal_example[]){
            {"Four slots", "shoal agent 10.0.0.1:7000 -n 4 --secret-file job.secret"},
            {"Through ssh, with the secret on stdin",
             "ssh node2 shoal agent 10.0.0.1:7000 -n 4 --secret-file - < job.secret"},
            {},
        },
    .run = run_agent,
};

const shoal_command shoal_local_agent_command = {
    .name = "local-agent",
    .operands = "ADDRESS LOG_DIRECTORY",
    .operands_min = 2,
    .operands_max = 2,
    .description = "Runs the agent of --here, whose driver writes the logs in LOG_DIRECTORY.",
    .options = options,
    .run = run_local_agent,
};
