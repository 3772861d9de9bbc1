/* Times one case with Shoal's client, or with plain TCP, and prints the seconds per op.
 *
 *   bench_client HOST:PORT add|read|queue BYTES [CLIENTS]
 *   bench_client HOST:PORT gather|scatter ROWS WIDTH IDS
 *   bench_client tcp add|read|queue BYTES
 *
 * add and scatter wait for each update, and queue only for the last. The tcp baseline transfers the
 * same bytes between two processes, with a one-byte request or acknowledgement, and discards them.
 * Each of CLIENTS has its own thread and connection, and all share one variable. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include <shoal/client.h>

#include "base/clock.h"
#include "base/pool.h"
#include "rpc/net/socket.h"

constexpr size_t ROUND_COUNT = 5;
constexpr uint64_t ROUND_NS = 60000000;
constexpr size_t ID_SET_COUNT = 64;
constexpr size_t CLIENTS_MAX = 256;

static shoal_error error;
static const char *op;
static shoal_array values;
static int peer_fd;
static size_t client_count = 1;
static struct client_thread {
    pthread_t thread;
    shoal_client *client;
    shoal_remote_variable *variable;
    size_t op_count;
    size_t next_set;
} client_threads[CLIENTS_MAX];
static int64_t *id_sets;
static size_t id_count;

static void require(bool condition)
{
    if (!condition) {
        fprintf(stderr, "bench_client: %s\n", *error.message != '\0' ? error.message : "failed");
        exit(1);
    }
}

static bool is_op(const char *name)
{
    return strcmp(op, name) == 0;
}

/* Returns a buffer of float ones. It uses huge pages, as NumPy's large arrays do. */
static void *allocate_ones(size_t size_bytes)
{
    shoal_buffer *buffer;
    require(shoal_buffer_new(size_bytes, &buffer, &error) == SHOAL_OK);
    for (size_t i = 0; i < size_bytes / sizeof(float); i++) {
        ((float *)buffer->data)[i] = 1;
    }
    return buffer->data;
}

static void *run_client(void *argument)
{
    struct client_thread *client_thread = argument;
    shoal_remote_variable *variable = client_thread->variable;
    size_t count = client_thread->op_count;
    for (size_t i = 0; i < count; i++) {
        shoal_array *result = nullptr;
        const int64_t *ids =
            id_count > 0 ? id_sets + client_thread->next_set++ % ID_SET_COUNT * id_count : nullptr;
        shoal_code code =
            is_op("read")      ? shoal_client_read(variable, &result, &error)
            : is_op("gather")  ? shoal_client_gather(variable, ids, id_count, &result, &error)
            : is_op("scatter") ? shoal_client_scatter_add(variable, ids, id_count, &values, &error)
                               : shoal_client_add(variable, &values, &error);
        require(code == SHOAL_OK);
        if (result == nullptr && (!is_op("queue") || i + 1 == count)) {
            require(shoal_client_flush(client_thread->client, &error) == SHOAL_OK);
        }
        shoal_array_free(result);
    }
    return nullptr;
}

static void run_shoal(size_t count)
{
    for (size_t i = 0; i < client_count; i++) {
        client_threads[i].op_count = count;
        require(i == 0 || pthread_create(&client_threads[i].thread, nullptr, run_client,
                                         &client_threads[i]) == 0);
    }
    run_client(&client_threads[0]);
    for (size_t i = 1; i < client_count; i++) {
        pthread_join(client_threads[i].thread, nullptr);
    }
}

static bool transfer_bytes(bool is_sending, size_t size_bytes)
{
    void *data = (void *)values.data;
    return (is_sending ? send(peer_fd, data, size_bytes, 0)
                       : recv(peer_fd, data, size_bytes, MSG_WAITALL)) == (ssize_t)size_bytes;
}

/* Runs one side of one op. The first byte of an update requests an acknowledgement, which queue
 * does only if `is_last`. */
static bool run_tcp_op(bool is_client, bool is_last)
{
    if (is_op("read")) {
        return transfer_bytes(is_client, 1) && transfer_bytes(!is_client, values.size_bytes);
    }
    char *needs_ack = (char *)values.data;
    *needs_ack = (char)(is_last || is_op("add"));
    return transfer_bytes(is_client, values.size_bytes) &&
           (!*needs_ack || transfer_bytes(!is_client, 1));
}

static void run_tcp(size_t count)
{
    for (size_t i = 0; i < count; i++) {
        require(run_tcp_op(true, i + 1 == count));
    }
}

static void start_tcp_peer(void)
{
    shoal_address address;
    int listener;
    require(shoal_address_parse("127.0.0.1:0", &address, &error) == SHOAL_OK &&
            shoal_socket_listen(&address, &listener, &error) == SHOAL_OK);
    address = shoal_socket_get_local_address(listener);
    int client_fd = socket(AF_INET, SOCK_STREAM, 0);
    require(client_fd >= 0 &&
            connect(client_fd, &address.any, shoal_address_get_size(&address)) == 0);
    int server_fd = accept(listener, nullptr, nullptr);
    pid_t child = fork();
    require(server_fd >= 0 && child >= 0);

    peer_fd = child == 0 ? server_fd : client_fd;
    close(child == 0 ? client_fd : server_fd);
    shoal_socket_tune(peer_fd);
    values.data = allocate_ones(values.size_bytes);
    if (child == 0) {
        while (run_tcp_op(false, false)) {
        }
        _exit(0);
    }
}

static void open_variable(const char *target, const int64_t dims[2])
{
    char name[64];
    snprintf(name, sizeof name, "bench/%lld/%lld", (long long)dims[0], (long long)dims[1]);
    const shoal_array zeros = {.dtype = SHOAL_FLOAT32, .rank = 2, .dims = dims};
    for (struct client_thread *client_thread = client_threads;
         client_thread < client_threads + client_count; client_thread++) {
        require(shoal_client_open(target, nullptr, &client_thread->client, &error) == SHOAL_OK &&
                shoal_client_variable(client_thread->client, name, &zeros, &client_thread->variable,
                                      &error) == SHOAL_OK);
    }
    values.data = allocate_ones(values.size_bytes);

    id_sets = calloc(ID_SET_COUNT * id_count + 1, sizeof *id_sets);
    require(id_sets != nullptr);
    for (size_t i = 0; i < ID_SET_COUNT * id_count; i++) {
        id_sets[i] = random() % dims[0];
    }
}

static int compare_doubles(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static uint64_t measure_ns(void (*run)(size_t), size_t count)
{
    uint64_t start_ns = shoal_now_ns();
    run(count);
    return shoal_now_ns() - start_ns;
}

/* Returns the median over the rounds. Calibrating `count` is the warm-up. */
static double measure_seconds_per_op(void (*run)(size_t))
{
    size_t count = 2;
    run(count);
    while (measure_ns(run, count) < ROUND_NS / 2) {
        count *= 2;
    }
    double rounds[ROUND_COUNT];
    for (size_t i = 0; i < ROUND_COUNT; i++) {
        rounds[i] = (double)measure_ns(run, count) / 1e9 / (double)count;
    }
    qsort(rounds, ROUND_COUNT, sizeof *rounds, compare_doubles);
    return rounds[ROUND_COUNT / 2];
}

int main(int count, char **arguments)
{
    if (count < 4 || count > 6) {
        fputs("usage: bench_client TARGET OP BYTES [CLIENTS], or TARGET OP ROWS WIDTH IDS\n",
              stderr);
        return 2;
    }
    op = arguments[2];
    int64_t dims[2] = {strtoll(arguments[3], nullptr, 10), 1};
    if (count == 6) {
        dims[1] = strtoll(arguments[4], nullptr, 10);
        id_count = strtoull(arguments[5], nullptr, 10);
    } else {
        dims[0] /= (int64_t)sizeof(float);
        client_count = count == 5 ? strtoull(arguments[4], nullptr, 10) : 1;
        require(client_count >= 1 && client_count <= CLIENTS_MAX);
    }
    static int64_t sent_count;
    sent_count = (count == 6 ? (int64_t)id_count : dims[0]) * dims[1];
    values =
        (shoal_array){SHOAL_FLOAT32, 1, &sent_count, nullptr, (size_t)sent_count * sizeof(float)};

    if (strcmp(arguments[1], "tcp") == 0) {
        start_tcp_peer();
        printf("%.9f\n", measure_seconds_per_op(run_tcp));
        close(peer_fd);
        wait(nullptr);
    } else {
        open_variable(arguments[1], dims);
        printf("%.9f\n", measure_seconds_per_op(run_shoal) / (double)client_count);
        for (size_t i = 0; i < client_count; i++) {
            require(shoal_client_close(client_threads[i].client, &error) == SHOAL_OK);
        }
    }
    return 0;
}
