#include "test_service.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "rpc/net/socket.h"

void send_bytes(shoal_call *call, const void *data, size_t size_bytes)
{
    shoal_call_send_slices(call, &(shoal_byte_slice){.data = data, .size_bytes = size_bytes}, 1);
}

static void finish_call(shoal_call *call, void *)
{
    shoal_call_finish(call, nullptr);
}

static void provide_whole_buffer(shoal_call *, void *, const uint8_t *, size_t message_bytes,
                                 shoal_receive_buffer *receive_buffer)
{
    void *memory = malloc(message_bytes);
    if (memory != nullptr) {
        *receive_buffer = (shoal_receive_buffer){0, message_bytes, memory, {free, memory}};
    }
}

static void on_echo_message(shoal_call *call, void *context, shoal_message *message)
{
    send_bytes(call, message->data, message->size_bytes);
    finish_call(call, context);
}

static void on_stream_message(shoal_call *call, void *context, shoal_message *message)
{
    ((test_service *)context)->stream_message_count++;
    send_bytes(call, message->data, message->size_bytes);
}

static void on_fail_message(shoal_call *call, void *, shoal_message *message)
{
    shoal_call_fail(call, (shoal_code)message->data[0], "%.*s", (int)message->size_bytes - 1,
                    (const char *)message->data + 1);
}

static void on_hang_start(shoal_call *call, void *context)
{
    ((test_service *)context)->hang_count++;
    shoal_call_pause(call);
}

static void on_hang_end(shoal_call *, void *context, const shoal_error *status)
{
    test_service *server = context;
    server->hang_count--;
    server->hang_code = status->code;
}

static void on_hanging_message(shoal_call *call, void *context, shoal_message *)
{
    char text[24];
    send_bytes(call, text, (size_t)sprintf(text, "%zu", ((test_service *)context)->hang_count));
    finish_call(call, context);
}

static void send_until_congested(shoal_call *call, void *context)
{
    static uint8_t zeros[FLOOD_MESSAGE_BYTES];
    while (!shoal_call_is_congested(call)) {
        send_bytes(call, zeros, sizeof zeros);
        ((test_service *)context)->flood_bytes += sizeof zeros;
    }
}

static const shoal_method methods[] = {
    {"/test/Echo", {.provide_buffer = provide_whole_buffer, .on_message = on_echo_message}},
    {"/test/Stream",
     {.streaming = true, .on_message = on_stream_message, .on_half_close = finish_call}},
    {"/test/Fail", {.on_message = on_fail_message}},
    {"/test/Hang", {.streaming = true, .on_start = on_hang_start, .on_end = on_hang_end}},
    {"/test/Flood",
     {.streaming = true, .on_start = send_until_congested, .on_drained = send_until_congested}},
    {"/test/Hanging", {.on_message = on_hanging_message}},
};

static void on_accept(void *context, int fd, const shoal_address *)
{
    test_service *server = context;
    server->accept_count++;
    shoal_service_adopt(server->service, fd);
}

shoal_code test_service_start(test_service *server, uv_loop_t *loop, const char *address,
                              shoal_service_options limits, shoal_error *error)
{
    shoal_address local;
    int fd;
    SHOAL_TRY(shoal_address_parse(address, &local, error));
    SHOAL_TRY(shoal_socket_listen(&local, &fd, error));
    local = shoal_socket_get_local_address(fd);
    shoal_address_format(&local, server->target);
    SHOAL_TRY(shoal_listener_new(loop, fd, on_accept, server, &server->listener, error));

    limits.methods = methods;
    limits.method_count = SHOAL_COUNT_OF(methods);
    limits.context = server;
    return shoal_service_new(loop, &limits, &server->service, error);
}

void test_service_stop(test_service *server)
{
    shoal_listener_close(server->listener);
    shoal_service_close(server->service);
    server->listener = nullptr;
    server->service = nullptr;
}
