/* Hidden commands that generate the man page and the bash completions from the command table. The
 * build runs them and installs their output. */
#include <stdio.h>
#include <string.h>

#include "cli/help.h"
#include "launch/job/job_record.h"

/* Prints `text` escaped for roff. Each newline starts a new paragraph. */
static void print_roff(const char *text)
{
    fputs("\\&", stdout);
    for (; *text != '\0'; text++) {
        switch (*text) {
        case '\n':
            fputs("\n.PP\n\\&", stdout);
            break;
        case '\\':
            fputs("\\e", stdout);
            break;
        case '-':
            fputs("\\-", stdout);
            break;
        case '\'':
            fputs("\\(aq", stdout);
            break;
        default:
            putchar(*text);
        }
    }
}

static void print_roff_option(const shoal_option *option)
{
    fputs(".TP\n\\fB", stdout);
    if (option->alias != nullptr) {
        print_roff(option->alias);
        fputs("\\fR, \\fB", stdout);
    }
    print_roff(option->name);
    fputs("\\fR \\fI", stdout);
    print_roff(option->value_name != nullptr ? option->value_name : "");
    fputs("\\fR\n", stdout);
    print_roff(option->help);
    putchar('\n');
}

static void print_roff_command(const shoal_command *command)
{
    printf(".SS shoal %s \\fR[OPTIONS] ", command->name);
    print_roff(command->operands != nullptr ? command->operands : "");
    putchar('\n');
    print_roff(command->description);
    putchar('\n');
    /* The last option is --help, which the page mentions once. */
    for (size_t i = 0; shoal_command_get_option(command, i + 1) != nullptr; i++) {
        print_roff_option(shoal_command_get_option(command, i));
    }
    for (const shoal_example *example = command->examples; example && example->command_line;
         example++) {
        fputs(".PP\n", stdout);
        print_roff(example->purpose);
        fputs(":\n.RS 4\n.EX\n", stdout);
        print_roff(example->command_line);
        fputs("\n.EE\n.RE\n", stdout);
    }
}

static int run_man_page(const shoal_command *command, char **arguments)
{
    static const char *const variables[][2] = {
        {"SHOAL_ENCRYPTION", "The default of an agent's --encryption. Each task gets its job's."},
        {"SHOAL_SECRET", "The secret of a job with --listen, and of its agents."},
        {"SHOAL_INTERFACE",
         "The interface, address or network at which other hosts reach this one."},
        {"SHOAL_TRANSPORT", "'tcp' turns shared memory off."},
        {"SHOAL_LIBTENSORFLOW", "The default of --libtensorflow."},
        {"SHOAL_LOG", "The minimum level of messages to show: debug, info, warning or error."},
        {"XDG_STATE_HOME", "Jobs are kept in its directory 'shoal'. By default ~/.local/state."},
        {"NO_COLOR", "Disables color."},
    };
    shoal_command_parse(command, arguments, nullptr);
    printf(".TH SHOAL 1 \"\" \"Shoal %s\"\n.nh\n.ad l\n"
           ".SH NAME\nshoal \\- " SHOAL_TAGLINE "\n"
           ".SH SYNOPSIS\n.B shoal\n.I COMMAND\n[OPTIONS]\n"
           ".SH DESCRIPTION\n"
           "Shoal starts a job's tasks on one machine, on several, on YARN or on Slurm,\n"
           "gives them each other's addresses, and replaces those that fail.\n.PP\n"
           "A JOB is an id, a name or a directory. A SIZE is written like 512M or 2GiB,\n"
           "and a TIME like 500ms, 30s or 1h30m. Every command has \\fB\\-\\-help\\fR.\n"
           ".SH COMMANDS\n",
           shoal_version());
    for (const shoal_command *const *entry = shoal_commands; *entry != nullptr; entry++) {
        if ((*entry)->summary != nullptr) {
            print_roff_command(*entry);
        }
    }
    puts(".SH ENVIRONMENT");
    for (size_t i = 0; i < SHOAL_COUNT_OF(variables); i++) {
        printf(".TP\n.B %s\n", variables[i][0]);
        print_roff(variables[i][1]);
        putchar('\n');
    }
    puts(".SH EXIT STATUS\n0 on success, 2 for a usage error, and 1 for other failures.\n"
         "\\fBshoal run\\fR exits with the status of the first task to fail,\n"
         "or 128 plus the signal that killed it.");
    return 0;
}

static void print_command_names(void)
{
    for (const shoal_command *const *entry = shoal_commands; *entry != nullptr; entry++) {
        if ((*entry)->summary != nullptr) {
            printf("%s ", (*entry)->name);
        }
    }
}

/* Prints the shell `case` branch that completes the value of `option`. */
static void print_value_case(const shoal_command *command, const shoal_option *option)
{
    const char *value = option->value_name;
    printf("    %s,%s) ", command->name, option->name);
    if (strcmp(value, "FILE") == 0) {
        printf("compopt -o default; ");
    } else if (strcmp(value, "DIR") == 0) {
        printf("compopt -o dirnames; ");
    } else if (value[strspn(value, "abcdefghijklmnopqrstuvwxyz0123456789|")] == '\0') {
        printf("words='");
        for (; *value != '\0'; value++) {
            putchar(*value == '|' ? ' ' : *value);
        }
        printf("'; ");
    }
    puts(": ;;");
}

static void print_command_cases(const shoal_command *command)
{
    const shoal_option *option;
    for (size_t i = 0; (option = shoal_command_get_option(command, i)) != nullptr; i++) {
        if (option->value_name != nullptr) {
            print_value_case(command, option);
        }
    }
    printf("    %s,*)\n        if [[ $current == -* ]]; then\n            words='", command->name);
    for (size_t i = 0; (option = shoal_command_get_option(command, i)) != nullptr; i++) {
        printf("%s ", option->name);
    }
    printf("'\n");

    const char *operands = command->operands != nullptr ? command->operands : "";
    if (command->takes_program) {
        printf("        else\n            compopt -o bashdefault -o default\n");
    } else if (strstr(operands, "JOB") != nullptr) {
        printf("        else\n            words=$(\"$1\" job-names 2>/dev/null)\n");
    } else if (strstr(operands, "COMMAND") != nullptr) {
        printf("        else\n            words=$commands\n");
    }
    printf("        fi ;;\n");
}

static int run_completion(const shoal_command *command, char **arguments)
{
    shoal_command_parse(command, arguments, nullptr);
    printf("# Completion of the shoal command, for bash.\n"
           "_shoal() {\n"
           "    local current=${COMP_WORDS[COMP_CWORD]} words='' word commands='");
    print_command_names();
    printf("'\n"
           "    COMPREPLY=()\n"
           "    if [[ \" ${COMP_WORDS[*]:0:COMP_CWORD} \" == *' -- '* ]]; then\n"
           "        compopt -o bashdefault -o default\n"
           "        [[ ${COMP_WORDS[COMP_CWORD - 1]} != -- || $current == */* ]] ||\n"
           "            mapfile -t COMPREPLY < <(compgen -c -- \"$current\")\n"
           "        return\n"
           "    fi\n"
           "    ((COMP_CWORD == 1)) && words=$commands ||\n"
           "    case ${COMP_WORDS[1]},${COMP_WORDS[COMP_CWORD - 1]} in\n");
    for (const shoal_command *const *entry = shoal_commands; *entry != nullptr; entry++) {
        if ((*entry)->summary != nullptr) {
            print_command_cases(*entry);
        }
    }
    /* Avoids `compgen -W`, which would perform shell expansion on user-chosen job names. */
    printf("    esac\n"
           "    while IFS= read -r word; do\n"
           "        [[ -n $word && $word == \"$current\"* ]] && COMPREPLY+=(\"$word\")\n"
           "    done <<<\"${words// /$'\\n'}\"\n"
           "    return 0\n"
           "}\n"
           "complete -F _shoal shoal\n");
    return 0;
}

/* Prints the job's id, and its name unless that contains shell metacharacters. */
static shoal_code print_job_names(void *, shoal_job_record *job, shoal_error *)
{
    puts(job->id);
    if (strpbrk(job->name, " !\"#$&'()*;<>?[\\]`{|}~") == nullptr) {
        puts(job->name);
    }
    return SHOAL_OK;
}

static int run_job_names(const shoal_command *command, char **arguments)
{
    shoal_command_parse(command, arguments, nullptr);
    shoal_error error;
    return shoal_job_record_for_each(print_job_names, nullptr, &error) == SHOAL_OK
               ? 0
               : shoal_command_report_error(&error);
}

const shoal_command shoal_man_page_command = {
    .name = "man-page", .description = "Prints the man page.", .run = run_man_page};

const shoal_command shoal_completion_command = {
    .name = "completion", .description = "Prints bash's completions.", .run = run_completion};

const shoal_command shoal_job_names_command = {
    .name = "job-names", .description = "Prints the valid values of JOB.", .run = run_job_names};
