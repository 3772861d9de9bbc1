#include "launch/backends/yarn/jvm.h"

#include <ctype.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/log.h"

/* Increment it here and in Main.java when a line or an argument changes. */
constexpr unsigned PROTOCOL_VERSION = 3;

typedef struct line_write {
    uv_write_t request;
    char text[];
} line_write;

static void on_closed(uv_handle_t *handle)
{
    shoal_jvm *jvm = handle->data;
    if (--jvm->open_handles == 0) {
        jvm->on_close(jvm->context);
    }
}

static void close_handle(void *handle)
{
    if (!uv_is_closing(handle)) {
        uv_close(handle, on_closed);
    }
}

static void on_exited(uv_process_t *process, int64_t, int)
{
    shoal_jvm_close_stdin(process->data);
    close_handle(process);
}

static void on_allocate(uv_handle_t *handle, size_t, uv_buf_t *buffer)
{
    shoal_jvm *jvm = handle->data;
    /* Discards a line that fills the buffer: protocol lines are shorter. */
    jvm->buffered_bytes %= sizeof jvm->line_buffer;
    *buffer = (uv_buf_t){jvm->line_buffer + jvm->buffered_bytes,
                         sizeof jvm->line_buffer - jvm->buffered_bytes};
}

static void on_read(uv_stream_t *stream, ssize_t size_bytes, const uv_buf_t *)
{
    shoal_jvm *jvm = stream->data;
    if (size_bytes < 0) {
        close_handle(stream);
        return;
    }
    jvm->buffered_bytes += (size_t)size_bytes;
    for (char *end; (end = memchr(jvm->line_buffer, '\n', jvm->buffered_bytes)) != nullptr;) {
        *end++ = '\0';
        char *rest = jvm->line_buffer;
        const char *verb = shoal_jvm_next_token(&rest);
        jvm->on_line(jvm->context, verb, rest);
        jvm->buffered_bytes -= (size_t)(end - jvm->line_buffer);
        memmove(jvm->line_buffer, end, jvm->buffered_bytes);
    }
}

char *shoal_jvm_next_token(char **rest)
{
    char *token = *rest;
    *rest += strcspn(token, " ");
    if (**rest != '\0') {
        *(*rest)++ = '\0';
    }
    return token;
}

/* Adds the options that the `hadoop` command gives every JVM. Java 8 ignores the others because of
 * the first. */
static void add_module_options(shoal_string_list *command)
{
    static const char *const packages[] = {
        "java.io",       "java.lang",         "java.lang.reflect", "java.math",
        "java.net",      "java.text",         "java.util",         "java.util.concurrent",
        "java.util.zip", "sun.security.util", "sun.security.x509",
    };
    shoal_string_list_add(command, "-XX:+IgnoreUnrecognizedVMOptions");
    shoal_string_list_add(command, "--enable-native-access=ALL-UNNAMED");
    for (size_t i = 0; i < SHOAL_COUNT_OF(packages); i++) {
        shoal_string_list_add_format(command, "--add-opens=java.base/%s=ALL-UNNAMED", packages[i]);
    }
}

/* Adds defaults that shorten startup and keep virtual memory within YARN's limit for a 1 GiB
 * container, and then the words of `user_options`, which override them. */
static void add_tuning_options(shoal_string_list *command, const char *user_options)
{
    static char *const defaults[] = {
        "-XX:TieredStopAtLevel=1",
        "-XX:-UsePerfData",
        "-XX:CompressedClassSpaceSize=96m",
        "-XX:ReservedCodeCacheSize=48m",
    };
    static const char separators[] = " \t\n";
    shoal_string_list_add_all(command, defaults, SHOAL_COUNT_OF(defaults));
    /* The JVM rejects two collectors, and an initial heap size above the maximum. */
    if (fnmatch("*-XX:+Use*GC*", user_options, 0) != 0) {
        shoal_string_list_add(command, "-XX:+UseSerialGC");
    }
    if (strstr(user_options, "-Xms") == nullptr) {
        shoal_string_list_add(command, "-Xmx384m");
    }
    for (const char *word = user_options; *(word += strspn(word, separators)) != '\0';) {
        size_t length = strcspn(word, separators);
        shoal_string_list_add_format(command, "%.*s", (int)length, word);
        word += length;
    }
}

static void build_command(shoal_string_list *command, const shoal_jvm_program *program)
{
    const char *home = getenv("JAVA_HOME");
    if (home != nullptr && home[0] != '\0') {
        shoal_string_list_add_format(command, "%s/bin/java", home);
    } else {
        shoal_string_list_add(command, "java");
    }
    add_module_options(command);
    add_tuning_options(command, program->options != nullptr ? program->options : "");
    /* With -Xrs, a NodeManager's SIGTERM terminates the JVM immediately, before it can report that
     * as the end of the job. */
    shoal_string_list_add(command, "-Xrs");
    shoal_string_list_add(command, SHOAL_JVM_MAIN_CLASS);
    shoal_string_list_add_format(command, "%u", PROTOCOL_VERSION);
    shoal_string_list_add(command, program->name);
    shoal_string_list_add_all(command, program->arguments->items, program->arguments->count);
    command->allocation_failed |= program->arguments->allocation_failed;
}

static shoal_code spawn_jvm(shoal_jvm *jvm, uv_loop_t *loop, const shoal_jvm_program *program,
                            const shoal_string_list *command, const shoal_string_list *environment,
                            shoal_error *error)
{
    uv_stdio_container_t streams[] = {
        {UV_CREATE_PIPE | UV_READABLE_PIPE, {.stream = (uv_stream_t *)&jvm->input}},
        {UV_CREATE_PIPE | UV_WRITABLE_PIPE, {.stream = (uv_stream_t *)&jvm->output}},
        {UV_INHERIT_FD, {.fd = program->stderr_fd}},
    };
    uv_process_options_t options = {.exit_cb = on_exited,
                                    .file = command->items[0],
                                    .args = command->items,
                                    .env = environment->items,
                                    .flags = program->new_session ? UV_PROCESS_DETACHED : 0,
                                    .stdio_count = SHOAL_COUNT_OF(streams),
                                    .stdio = streams};
    jvm->open_handles++;
    int status = uv_spawn(loop, &jvm->process, &options);
    if (status != 0) {
        close_handle(&jvm->process);
        return shoal_fail_errno(error, -status, "YARN needs Java (see JAVA_HOME): cannot run '%s'",
                                options.file);
    }
    uv_read_start((uv_stream_t *)&jvm->output, on_allocate, on_read);
    return SHOAL_OK;
}

shoal_code shoal_jvm_start(shoal_jvm *jvm, uv_loop_t *loop, const shoal_jvm_program *program,
                           shoal_error *error)
{
    uv_pipe_init(loop, &jvm->input, false);
    uv_pipe_init(loop, &jvm->output, false);
    jvm->input.data = jvm->output.data = jvm->process.data = jvm;
    jvm->open_handles = 2;

    shoal_string_list command = {};
    shoal_string_list environment = {};
    build_command(&command, program);
    shoal_string_list_inherit_env(&environment);
    shoal_string_list_set_env(&environment, "CLASSPATH=%s", program->class_path);
    /* For non-ASCII job names and paths. */
    shoal_string_list_set_env(&environment, "LC_ALL=C.UTF-8");
    shoal_string_list_set_env(&environment, "MALLOC_ARENA_MAX=2");
    command.allocation_failed |= environment.allocation_failed;

    shoal_code code = shoal_string_list_check(&command, error);
    if (code == SHOAL_OK) {
        code = spawn_jvm(jvm, loop, program, &command, &environment, error);
    }
    if (code != SHOAL_OK) {
        close_handle(&jvm->input);
        close_handle(&jvm->output);
    }
    shoal_string_list_free(&command);
    shoal_string_list_free(&environment);
    return code;
}

static void on_written(uv_write_t *request, int)
{
    free(request);
}

void shoal_jvm_send_line(shoal_jvm *jvm, const char *format, ...)
{
    char text[SHOAL_JVM_LINE_BYTES_MAX];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);

    size_t length = strlen(text);
    line_write *pending = malloc(sizeof *pending + length + 1);
    if (pending == nullptr) {
        shoal_log(SHOAL_LOG_ERROR, "no memory for a message to YARN");
        shoal_jvm_close_stdin(jvm);
        return;
    }
    for (size_t i = 0; i < length; i++) {
        pending->text[i] = iscntrl((unsigned char)text[i]) ? ' ' : text[i];
    }
    pending->text[length] = '\n';
    uv_buf_t buffer = {pending->text, length + 1};
    if (uv_write(&pending->request, (uv_stream_t *)&jvm->input, &buffer, 1, on_written) != 0) {
        free(pending); /* The JVM has exited, and `on_close` will be called. */
    }
}

void shoal_jvm_close_stdin(shoal_jvm *jvm)
{
    close_handle(&jvm->input);
}
