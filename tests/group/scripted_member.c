/* A member that executes a test's commands: scripted_member SOCKET
 *
 * It connects to the Unix socket and sends its task identity. Each input line is a JSON array of
 * commands, answered by a line with an array of replies. At end of input it closes its groups and
 * exits 0. scripted_job.py is the client. */
#include <assert.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <jansson.h>

#include "base/macros.h"
#include "collective_case.h"
#include "fault_injector.h"

#define GROUPS_MAX 256
#define REQUESTS_MAX 256

typedef struct pending_request {
    shoal_request *request;
    collective_case *test_case;
} pending_request;

static int test_socket;
static shoal_group *groups[GROUPS_MAX]; /* Index 0 is the job's group. */
static pending_request requests[REQUESTS_MAX];

/* Returns 0 for a missing field, and 1 for `true`. */
static uint64_t get_integer(const json_t *command, const char *key)
{
    const json_t *value = json_object_get(command, key);
    return json_is_true(value) ? 1 : (uint64_t)json_integer_value(value);
}

static const char *get_string(const json_t *command, const char *key)
{
    return json_string_value(json_object_get(command, key));
}

static shoal_group *get_group(const json_t *command)
{
    return groups[get_integer(command, "group")];
}

static json_t *pack_ids(const uint32_t *ids, uint32_t count)
{
    json_t *array = json_array();
    for (uint32_t i = 0; i < count; i++) {
        json_array_append_new(array, json_integer(ids[i]));
    }
    return array;
}

static json_t *pack_status(shoal_code code, const shoal_error *error)
{
    return json_pack("{s:s, s:s}", "code", shoal_code_name(code), "message",
                     code == SHOAL_OK ? "" : error->message);
}

static json_t *handle_view(const json_t *command)
{
    const shoal_group *group = get_group(command);
    return json_pack("{s:s, s:i, s:i, s:I, s:o, s:b}", "code", "OK", "member",
                     shoal_group_member(group), "rank", shoal_group_rank(group), "epoch",
                     (json_int_t)shoal_group_epoch(group), "members",
                     pack_ids(shoal_group_members(group), shoal_group_size(group)), "elastic",
                     shoal_group_is_elastic(group));
}

static json_t *handle_open(const json_t *command)
{
    shoal_group_options options = {.secret = get_string(command, "secret"),
                                   .role = get_string(command, "role"),
                                   .task_index = (uint32_t)get_integer(command, "task_index"),
                                   .attempt = (uint32_t)get_integer(command, "attempt"),
                                   .interface = get_string(command, "interface"),
                                   .transport = get_string(command, "transport"),
                                   .timeout_ms = get_integer(command, "timeout_ms")};
    shoal_error error;
    shoal_code code = shoal_group_open(&options, &groups[get_integer(command, "group")], &error);
    return code == SHOAL_OK ? handle_view(command) : pack_status(code, &error);
}

static json_t *handle_subgroup(const json_t *command)
{
    const json_t *list = json_object_get(command, "ranks");
    uint32_t ranks[CASE_MEMBERS_MAX];
    uint32_t count = (uint32_t)json_array_size(list);
    for (uint32_t i = 0; i < count; i++) {
        ranks[i] = (uint32_t)json_integer_value(json_array_get(list, i));
    }
    shoal_error error;
    shoal_code code = shoal_group_subgroup(groups[get_integer(command, "parent")], ranks, count,
                                           &groups[get_integer(command, "group")], &error);
    return code == SHOAL_OK ? handle_view(command) : pack_status(code, &error);
}

static json_t *handle_close(const json_t *command)
{
    shoal_group_close(get_group(command));
    groups[get_integer(command, "group")] = nullptr;
    return pack_status(SHOAL_OK, nullptr);
}

static collective_case *parse_case(const json_t *command)
{
    case_spec spec = {.kind = (shoal_call_kind)get_integer(command, "kind"),
                      .dtype = (shoal_dtype)get_integer(command, "dtype"),
                      .op = (shoal_op)get_integer(command, "op"),
                      .count = get_integer(command, "count"),
                      .root = (uint32_t)get_integer(command, "root"),
                      .tag = get_integer(command, "tag"),
                      .seed = (uint32_t)get_integer(command, "seed"),
                      .misalignment = (uint32_t)get_integer(command, "misalignment"),
                      .in_place = get_integer(command, "in_place"),
                      .unequal = get_integer(command, "unequal"),
                      .is_inexact = get_integer(command, "inexact"),
                      .lacks_state = get_integer(command, "lacks_state")};
    return collective_case_new(&spec, get_group(command));
}

/* Checks and frees `test_case`, and builds the reply. */
static json_t *finish_case(collective_case *test_case, shoal_code code,
                           const shoal_outcome *outcome, const shoal_error *error)
{
    json_t *reply = pack_status(code, error);
    const char *violation = collective_case_check(test_case, code, outcome);
    json_object_update_new(reply,
                           json_pack("{s:s?, s:I, s:I, s:i, s:o, s:o, s:i, s:i, s:I}", "violation",
                                     violation, "digest", (json_int_t)test_case->digest, "epoch",
                                     (json_int_t)outcome->epoch, "rank", outcome->rank, "members",
                                     pack_ids(outcome->members, outcome->size), "lost",
                                     pack_ids(outcome->lost, outcome->lost_count), "joined",
                                     outcome->joined_count, "source", outcome->source, "count",
                                     (json_int_t)outcome->count));
    collective_case_free(test_case);
    return reply;
}

/* With "inject", counts the stages and raises "signal" at "stage". With "queued", runs the call on
 * the progress thread. */
static json_t *handle_call(const json_t *command)
{
    collective_case *test_case = parse_case(command);
    shoal_outcome outcome = {};
    shoal_error error;
    shoal_code code;
    if (get_integer(command, "inject")) {
        fault_injector_arm((uint32_t)get_integer(command, "stage"),
                           (int)get_integer(command, "signal"));
    }
    if (get_integer(command, "queued")) {
        shoal_request *request = nullptr;
        code = shoal_group_start(get_group(command), &test_case->call, &request, &error);
        code = code == SHOAL_OK ? shoal_request_wait(request, &outcome, &error) : code;
    } else {
        code = collective_case_run(test_case, get_group(command), &outcome, &error);
    }
    uint32_t stage_count = fault_injector_disarm();
    json_t *reply = finish_case(test_case, code, &outcome, &error);
    json_object_set_new(reply, "stages", json_integer(stage_count));
    return reply;
}

static json_t *handle_start(const json_t *command)
{
    pending_request *slot = &requests[get_integer(command, "request")];
    slot->test_case = parse_case(command);
    shoal_error error;
    return pack_status(
        shoal_group_start(get_group(command), &slot->test_case->call, &slot->request, &error),
        &error);
}

static json_t *handle_test(const json_t *command)
{
    return json_pack("{s:s, s:b}", "code", "OK", "done",
                     shoal_request_test(requests[get_integer(command, "request")].request));
}

static json_t *handle_wait(const json_t *command)
{
    pending_request *slot = &requests[get_integer(command, "request")];
    shoal_outcome outcome = {};
    shoal_error error;
    shoal_code code = shoal_request_wait(slot->request, &outcome, &error);
    return finish_case(slot->test_case, code, &outcome, &error);
}

/* Forks. The child calls a barrier, whose result is the reply, and then stays alive until the test
 * closes the socket. */
static json_t *handle_fork(const json_t *command)
{
    int pipe_fds[2];
    shoal_error error = {};
    if (pipe(pipe_fds) == 0 && fork() == 0) {
        shoal_barrier(get_group(command), nullptr, &error);
        if (get_integer(command, "close")) {
            shoal_group_close(get_group(command));
        }
        if (write(pipe_fds[1], &error, sizeof error) > 0) {
            poll(&(struct pollfd){.fd = test_socket, .events = POLLRDHUP}, 1, -1);
        }
        _exit(0);
    }
    ssize_t read_bytes = read(pipe_fds[0], &error, sizeof error);
    assert(read_bytes == sizeof error);
    return pack_status(error.code, &error);
}

/* Exits without closing the group or replying. */
static json_t *handle_exit(const json_t *command)
{
    _exit((int)get_integer(command, "status"));
}

static json_t *handle_command(const json_t *command)
{
    static const struct {
        const char *action;
        json_t *(*handler)(const json_t *command);
    } handlers[] = {
        {"open", handle_open}, {"view", handle_view},   {"subgroup", handle_subgroup},
        {"call", handle_call}, {"start", handle_start}, {"test", handle_test},
        {"wait", handle_wait}, {"close", handle_close}, {"fork", handle_fork},
        {"exit", handle_exit},
    };
    for (size_t i = 0; i < SHOAL_COUNT_OF(handlers); i++) {
        if (strcmp(handlers[i].action, get_string(command, "action")) == 0) {
            return handlers[i].handler(command);
        }
    }
    abort();
}

static void send_reply(json_t *message)
{
    char *line = json_dumps(message, JSON_COMPACT);
    assert(line != nullptr);
    dprintf(test_socket, "%s\n", line);
    free(line);
    json_decref(message);
}

static FILE *connect_to_test(const char *path)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s", path);
    test_socket = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (test_socket < 0 || connect(test_socket, (struct sockaddr *)&address, sizeof address) != 0) {
        perror(path);
        exit(1);
    }
    return fdopen(test_socket, "r");
}

static void ignore_signal(int)
{
}

int main(int argc, char **argv)
{
    assert(argc == 2);
    /* SIGUSR1 only interrupts system calls, as a profiler's signal would. */
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = ignore_signal, .sa_flags = SA_RESTART},
              nullptr);
    FILE *input = connect_to_test(argv[1]);
    send_reply(json_pack("{s:i, s:s?, s:s?, s:s?}", "pid", getpid(), "role", getenv("SHOAL_ROLE"),
                         "task", getenv("SHOAL_TASK_INDEX"), "attempt", getenv("SHOAL_ATTEMPT")));
    char *line = nullptr;
    for (size_t capacity = 0; getline(&line, &capacity, input) > 0;) {
        json_t *commands = json_loads(line, 0, nullptr);
        json_t *replies = json_array();
        for (size_t i = 0; i < json_array_size(commands); i++) {
            json_array_append_new(replies, handle_command(json_array_get(commands, i)));
        }
        json_decref(commands);
        send_reply(replies);
    }
    free(line);
    fclose(input);
    for (size_t i = GROUPS_MAX; i-- > 0;) {
        shoal_group_close(groups[i]);
    }
    return 0;
}
