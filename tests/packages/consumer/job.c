/* The job that every package must run: see ../installs.py. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

#include <shoal/shoal.h>

static shoal_error error;

static void exit_on_error(shoal_code code)
{
    if (code != SHOAL_OK) {
        fprintf(stderr, "%s\n", error.message);
        exit(1);
    }
}

static int64_t round_trip_through_server(int64_t number)
{
    shoal_server *server;
    shoal_client *client;
    shoal_remote_variable *variable;
    int64_t read = 0;
    exit_on_error(
        shoal_server_new_from_json("{\"ps\": [\"127.0.0.1:0\"]}", NULL, -1, NULL, &server, &error));
    exit_on_error(shoal_server_start(server, &error));
    exit_on_error(shoal_client_open(shoal_server_target(server), NULL, &client, &error));
    exit_on_error(shoal_client_variable(
        client, "total", &(shoal_array){SHOAL_INT64, 0, NULL, &number, sizeof number}, &variable,
        &error));
    exit_on_error(shoal_client_read_into(variable, &read, sizeof read, &error));
    exit_on_error(shoal_client_close(client, &error));
    shoal_server_free(server);
    return read;
}

int main(void)
{
    shoal_group *group;
    exit_on_error(shoal_group_open(NULL, &group, &error));
    exit_on_error(shoal_barrier(group, NULL, &error));
    if (shoal_group_member(group) == 2) {
        raise(SIGKILL);
    }
    int64_t total = shoal_group_member(group) + 20;
    exit_on_error(shoal_allreduce(group, &total, &total, 1, SHOAL_INT64, SHOAL_SUM, NULL, &error));
    printf("total %d of %u\n", (int)round_trip_through_server(total), shoal_group_size(group));
    shoal_group_close(group);
    return 0;
}
