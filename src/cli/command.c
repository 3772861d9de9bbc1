#include "cli/command.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "base/text.h"
#include "cli/help.h"
#include "cli/suggest.h"

extern const shoal_command shoal_agent_command;
extern const shoal_command shoal_bench_command;
extern const shoal_command shoal_completion_command;
extern const shoal_command shoal_help_command;
extern const shoal_command shoal_job_names_command;
extern const shoal_command shoal_kubernetes_agent_command;
extern const shoal_command shoal_kubernetes_driver_command;
extern const shoal_command shoal_list_command;
extern const shoal_command shoal_local_agent_command;
extern const shoal_command shoal_logs_command;
extern const shoal_command shoal_man_page_command;
extern const shoal_command shoal_prune_command;
extern const shoal_command shoal_resume_command;
extern const shoal_command shoal_run_command;
extern const shoal_command shoal_scale_command;
extern const shoal_command shoal_serve_command;
extern const shoal_command shoal_slurm_agent_command;
extern const shoal_command shoal_slurm_step_command;
extern const shoal_command shoal_yarn_agent_command;
extern const shoal_command shoal_yarn_master_command;
extern const shoal_command shoal_status_command;
extern const shoal_command shoal_stop_command;
extern const shoal_command shoal_up_command;
extern const shoal_command shoal_version_command;

const shoal_command *const shoal_commands[] = {
    &shoal_run_command,
    &shoal_up_command,
    &shoal_agent_command,
    &shoal_list_command,
    &shoal_status_command,
    &shoal_logs_command,
    &shoal_scale_command,
    &shoal_stop_command,
    &shoal_resume_command,
    &shoal_prune_command,
    &shoal_serve_command,
    &shoal_bench_command,
    &shoal_help_command,
    &shoal_version_command,
    &shoal_local_agent_command,
    &shoal_slurm_step_command,
    &shoal_slurm_agent_command,
    &shoal_yarn_master_command,
    &shoal_yarn_agent_command,
    &shoal_kubernetes_driver_command,
    &shoal_kubernetes_agent_command,
    &shoal_man_page_command,
    &shoal_completion_command,
    &shoal_job_names_command,
    nullptr,
};

static const shoal_option help_option = {
    .name = "--help", .alias = "-h", .help = "Show this command's help."};

shoal_code shoal_command_find(const char *name, const shoal_command **out, shoal_error *error)
{
    shoal_suggestion suggestion = {.input = name};
    for (const shoal_command *const *command = shoal_commands; *command != nullptr; command++) {
        if (strcmp(name, (*command)->name) == 0) {
            *out = *command;
            return SHOAL_OK;
        }
        if ((*command)->summary != nullptr) {
            shoal_suggestion_add_candidate(&suggestion, (*command)->name);
        }
    }
    return shoal_suggestion_fail(&suggestion, "command", error);
}

const shoal_option *shoal_command_get_option(const shoal_command *command, size_t index)
{
    const shoal_option *lists[] = {command->options, command->shared_options};
    for (size_t i = 0; i < SHOAL_COUNT_OF(lists); i++) {
        for (const shoal_option *option = lists[i]; option && option->name; option++) {
            if (index-- == 0) {
                return option;
            }
        }
    }
    return index == 0 ? &help_option : nullptr;
}

static shoal_code find_option(const shoal_command *command, const char *name,
                              const shoal_option **out, shoal_error *error)
{
    shoal_suggestion suggestion = {.input = name};
    const shoal_option *option;
    for (size_t i = 0; (option = shoal_command_get_option(command, i)) != nullptr; i++) {
        if (strcmp(name, option->name) == 0 || (option->alias && !strcmp(name, option->alias))) {
            *out = option;
            return SHOAL_OK;
        }
        shoal_suggestion_add_candidate(&suggestion, option->name);
    }
    return shoal_suggestion_fail(&suggestion, "option", error);
}

/* Parses the option at `*cursor`, in any of the forms "--name value", "--name=value", "-n value"
 * and "-nvalue", and advances `*cursor` past it. */
static shoal_code parse_option(const shoal_command *command, char ***cursor, void *settings,
                               shoal_error *error)
{
    const char *argument = *(*cursor)++;
    bool is_short_option =
        argument[1] != '-' && strspn(argument + 2, "abcdefghijklmnopqrstuvwxyz") == 0;
    size_t length = is_short_option ? 2 : strcspn(argument, "=");
    const char *text = nullptr;
    if (argument[length] != '\0') {
        text = argument + length + (argument[length] == '=');
    }

    char name[64];
    snprintf(name, sizeof name, "%.*s", (int)length, argument);
    const shoal_option *option;
    SHOAL_TRY(find_option(command, name, &option, error));
    if (option == &help_option) {
        shoal_help_print(command);
        exit(0);
    }

    if (option->value_name == nullptr && text != nullptr) {
        return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "%s takes no value", name);
    }
    if (option->value_name != nullptr && text == nullptr) {
        if (**cursor == nullptr || shoal_starts_with(**cursor, "--")) {
            return shoal_fail(error, SHOAL_INVALID_ARGUMENT, "%s needs a value: %s %s", name, name,
                              option->value_name);
        }
        text = *(*cursor)++;
    }
    shoal_code code = option->parse(text, (char *)settings + option->offset, error);
    if (code != SHOAL_OK) {
        shoal_error_prefix(error, "%s", name);
    }
    return code;
}

size_t shoal_command_parse(const shoal_command *command, char **arguments, void *settings)
{
    size_t count = 0;
    bool options_ended = false;
    for (char **cursor = arguments; *cursor != nullptr;) {
        shoal_error error;
        if (options_ended || (*cursor)[0] != '-' || (*cursor)[1] == '\0') {
            arguments[count++] = *cursor++;
            options_ended |= command->takes_program;
        } else if (strcmp(*cursor, "--") == 0) {
            options_ended = true;
            cursor++;
        } else if (parse_option(command, &cursor, settings, &error) != SHOAL_OK) {
            exit(shoal_command_report_usage_error(command, "%s", error.message));
        }
    }
    arguments[count] = nullptr;

    if (count < command->operands_min) {
        exit(shoal_command_report_usage_error(command, "%s needs %s", command->name,
                                              command->operands));
    }
    if (count > command->operands_max) {
        exit(shoal_command_report_usage_error(command, "unexpected argument '%s'",
                                              arguments[command->operands_max]));
    }
    return count;
}

int shoal_command_report_usage_error(const shoal_command *command, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    shoal_vlog(SHOAL_LOG_ERROR, format, arguments);
    va_end(arguments);
    fprintf(stderr, "Try 'shoal %s%s--help'.\n", command ? command->name : "", command ? " " : "");
    return SHOAL_EXIT_USAGE;
}

int shoal_command_report_error(const shoal_error *error)
{
    shoal_log(SHOAL_LOG_ERROR, "%s", error->message);
    return SHOAL_EXIT_FAILURE;
}
