/* A child JVM on a libuv loop that runs one of the programs in java/yarn.
 *
 * The two processes exchange lines on the JVM's stdin and stdout. A line has a verb,
 * space-separated tokens and optionally a final free text. The JVM aborts its work at the end of
 * its stdin, which it reaches however this process exits. A jar with another protocol version only
 * prints "incompatible". */
#ifndef SHOAL_LAUNCH_BACKENDS_YARN_JVM_H
#define SHOAL_LAUNCH_BACKENDS_YARN_JVM_H

#include <uv.h>

#include "launch/util/string_list.h"

#define SHOAL_JVM_MAIN_CLASS "dev.shoal.yarn.Main"

constexpr size_t SHOAL_JVM_LINE_BYTES_MAX = 8 * SHOAL_KIB;

/* Set the callbacks and `context`, and zero the other fields. */
typedef struct shoal_jvm {
    /* Receives each line. `rest` may be split with shoal_jvm_next_token. Lines with an unknown verb
     * are the JVM's own output and should be ignored. */
    void (*on_line)(void *context, const char *verb, char *rest);
    /* Called after the last line. The callback may free the shoal_jvm. */
    void (*on_close)(void *context);
    void *context;

    uv_process_t process;
    uv_pipe_t input;
    uv_pipe_t output;
    unsigned open_handles;
    char line_buffer[SHOAL_JVM_LINE_BYTES_MAX];
    size_t buffered_bytes;
} shoal_jvm;

typedef struct shoal_jvm_program {
    const char *class_path;
    const char *options; /* The user's JVM options, separated by white space, or nullptr. */
    const char *name;    /* "client", "master" or "claim". */
    const shoal_string_list *arguments;
    int stderr_fd;
    bool new_session; /* Detaches the JVM from the terminal, so that Ctrl-C does not reach it. */
} shoal_jvm_program;

/* Spawns the JVM. `on_close` is called later even if this fails. */
[[nodiscard]] shoal_code shoal_jvm_start(shoal_jvm *jvm, uv_loop_t *loop,
                                         const shoal_jvm_program *program, shoal_error *error);

/* Sends one line, with control characters replaced by spaces. */
void shoal_jvm_send_line(shoal_jvm *jvm, const char *format, ...) SHOAL_PRINTF(2, 3);

/* Closes the JVM's stdin. May be called more than once. */
void shoal_jvm_close_stdin(shoal_jvm *jvm);

/* Removes and returns the first token of `*rest`, modifying it in place. Returns "" if there is
 * none. */
char *shoal_jvm_next_token(char **rest);

#endif
