/* The --help output, generated from the command table. */
#ifndef SHOAL_CLI_HELP_H
#define SHOAL_CLI_HELP_H

#include <stdio.h>

#include "cli/command.h"

#define SHOAL_TAGLINE "launch, reduce and serve for distributed training"

/* Prints the list of commands to `stream`. */
void shoal_help_print_overview(FILE *stream);

/* Prints the usage, options and examples of `command` to stdout. */
void shoal_help_print(const shoal_command *command);

#endif
