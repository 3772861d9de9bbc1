/* Commands and their options. Each command is described by one table, which drives its parser, its
 * help, the man page and the shell completions. To add a command, define it and list it in
 * command.c. */
#ifndef SHOAL_CLI_COMMAND_H
#define SHOAL_CLI_COMMAND_H

#include <stddef.h>

#include "base/error.h"

constexpr int SHOAL_EXIT_FAILURE = 1;
constexpr int SHOAL_EXIT_USAGE = 2;

/* Validates `text`, which is valid until the process exits, and stores its value in `field`. The
 * caller prefixes an error with the option's name. option_parsers.h has the common parsers. */
typedef shoal_code shoal_option_parser(const char *text, void *field, shoal_error *error);

typedef struct shoal_option {
    const char *name;       /* "--memory" or "-n". */
    const char *value_name; /* "SIZE", or nullptr for a flag. FILE, DIR and "a|b" are completed. */
    shoal_option_parser *parse;
    size_t offset;     /* Of the field in the command's settings struct. */
    const char *help;  /* Full sentences that include the default, if any. */
    const char *alias; /* Another name, or nullptr. */
} shoal_option;

typedef struct shoal_example {
    const char *purpose;
    const char *command_line;
} shoal_example;

typedef struct shoal_command shoal_command;

/* Each array is terminated by a zeroed entry, and may be nullptr. */
struct shoal_command {
    const char *name;
    const char *operands; /* "JOB N", or nullptr for none. */
    size_t operands_min;
    size_t operands_max;
    bool takes_program;  /* The first operand ends the options. */
    const char *summary; /* For the list of commands. nullptr hides an internal command. */
    const char *description;
    const shoal_option *options;
    const shoal_option *shared_options; /* Further options, shared with another command. */
    const shoal_example *examples;
    /* `arguments` are those after the command's name, null-terminated. Returns the exit status. */
    int (*run)(const shoal_command *command, char **arguments);
};

/* All commands, terminated by nullptr. */
extern const shoal_command *const shoal_commands[];

/* Finds the command called `name`. The error for an unknown name suggests a similar one. */
[[nodiscard]] shoal_code shoal_command_find(const char *name, const shoal_command **out,
                                            shoal_error *error);

/* Returns the option at `index`, or nullptr past the end. The last option is --help. */
const shoal_option *shoal_command_get_option(const shoal_command *command, size_t index);

/* Parses the options into `settings`, which contains the defaults. Leaves only the operands in
 * `arguments`, and returns their count. Exits the process after --help or a usage error. */
size_t shoal_command_parse(const shoal_command *command, char **arguments, void *settings);

/* Prints an error and a pointer to --help on stderr, and returns SHOAL_EXIT_USAGE. `command` may be
 * nullptr. */
int shoal_command_report_usage_error(const shoal_command *command, const char *format, ...)
    SHOAL_PRINTF(2, 3);

/* Prints `error` on stderr, and returns SHOAL_EXIT_FAILURE. */
int shoal_command_report_error(const shoal_error *error);

#endif
