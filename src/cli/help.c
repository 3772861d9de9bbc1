#include "cli/help.h"

#include <string.h>

constexpr int LINE_COLUMNS = 80;
constexpr int OPTION_COLUMNS = 28;

/* Prints `text` with word wrapping, starting at `column`. Later lines start at `indent`. */
static void print_wrapped(const char *text, int column, int indent)
{
    while (*text != '\0') {
        int length = (int)strcspn(text, " \n");
        if (column > indent && column + 1 + length > LINE_COLUMNS) {
            putchar('\n');
            column = 0;
        }
        int gap = column > indent ? 1 : indent - column;
        column += printf("%*s%.*s", gap, "", length, text);
        text += length;
        if (*text == '\n') {
            printf("\n\n");
            column = 0;
        }
        text += strspn(text, " \n");
    }
    putchar('\n');
}

static void print_option(const shoal_option *option)
{
    int column = printf("  ");
    if (option->alias != nullptr) {
        column += printf("%s, ", option->alias);
    }
    column += printf("%s", option->name);
    if (option->value_name != nullptr) {
        column += printf(" %s", option->value_name);
    }
    if (column + 2 > OPTION_COLUMNS) {
        putchar('\n');
        column = 0;
    }
    print_wrapped(option->help, column, OPTION_COLUMNS);
}

void shoal_help_print(const shoal_command *command)
{
    printf("Usage: shoal %s [OPTIONS]%s%s\n\n", command->name, command->operands ? " " : "",
           command->operands ? command->operands : "");
    print_wrapped(command->description, 0, 0);

    printf("\nOptions:\n");
    const shoal_option *option;
    for (size_t i = 0; (option = shoal_command_get_option(command, i)) != nullptr; i++) {
        print_option(option);
    }

    for (const shoal_example *example = command->examples; example && example->command_line;
         example++) {
        printf("\n%s  # %s\n  %s\n", example == command->examples ? "Examples:\n" : "",
               example->purpose, example->command_line);
    }
}

void shoal_help_print_overview(FILE *stream)
{
    fprintf(stream, "Shoal: " SHOAL_TAGLINE "\n\nUsage: shoal COMMAND [OPTIONS]\n\nCommands:\n");
    for (const shoal_command *const *command = shoal_commands; *command != nullptr; command++) {
        if ((*command)->summary != nullptr) {
            fprintf(stream, "  %-10s%s\n", (*command)->name, (*command)->summary);
        }
    }
    fprintf(stream, "\nExample:\n  shoal run -n 4 -- python train.py\n\n"
                    "'shoal COMMAND --help' has each command's options and examples.\n");
}

static int run_help(const shoal_command *command, char **arguments)
{
    if (shoal_command_parse(command, arguments, nullptr) == 0) {
        shoal_help_print_overview(stdout);
        return 0;
    }
    shoal_error error;
    if (shoal_command_find(arguments[0], &command, &error) != SHOAL_OK) {
        return shoal_command_report_usage_error(nullptr, "%s", error.message);
    }
    shoal_help_print(command);
    return 0;
}

static int run_version(const shoal_command *command, char **arguments)
{
    shoal_command_parse(command, arguments, nullptr);
    printf("shoal %s\n", shoal_version());
    return 0;
}

const shoal_command shoal_help_command = {
    .name = "help",
    .operands = "[COMMAND]",
    .operands_max = 1,
    .summary = "Show a command's options and examples",
    .description = "Lists the commands, or shows the options and examples of one.",
    .examples = (const shoal_example[]){{"How to run a job", "shoal help run"}, {}},
    .run = run_help,
};

const shoal_command shoal_version_command = {
    .name = "version",
    .summary = "Show the version",
    .description = "Prints Shoal's version.",
    .examples = (const shoal_example[]){{"The same, as an option", "shoal --version"}, {}},
    .run = run_version,
};
