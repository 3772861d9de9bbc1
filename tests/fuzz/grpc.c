/* Fuzzes a service's input path: HTTP/2 frames, the messages in them, and paused calls. The client
 * first sends the preface and starts a call to each method. The fuzz input is the frames that
 * follow, each as four bytes (length, type, flags and stream id) and its payload. */
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "fuzz/fuzz.h"
#include "proto/eager.pb-c.h"
#include "rpc/codec/zero_copy_codec.h"
#include "rpc/grpc/service.h"

/* Unused bits of a frame's type byte, which select actions to perform after the frame is sent. */
constexpr uint8_t THEN_RUN_LOOP = 0x80;
constexpr uint8_t THEN_RESUME = 0x40;

#define REQUEST(stream, name)                                            \
    "\0\0\x1c\1\4\0\0\0" stream "\x83\x86\1\1z\4\2/" name "\x0F\x10\x10" \
    "application/grpc"

static const char preamble[] =
    "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0" REQUEST("\1", "u") REQUEST("\3", "s")
        REQUEST("\5", "p");

static shoal_call *paused_call;

static void echo_message(shoal_call *call, void *, shoal_message *message)
{
    shoal_call_send_slices(call, &(shoal_byte_slice){message->data, message->size_bytes, {0}}, 1);
}

static void finish_call(shoal_call *call, void *)
{
    shoal_call_finish(call, nullptr);
}

static void resume_paused_call(void)
{
    if (paused_call != nullptr) {
        shoal_call_resume(paused_call);
    }
    paused_call = nullptr;
}

static void echo_and_pause(shoal_call *call, void *context, shoal_message *message)
{
    require(call != paused_call);
    echo_message(call, context, message);
    resume_paused_call();
    shoal_call_pause(paused_call = call);
}

static void on_pausing_call_end(shoal_call *call, void *, const shoal_error *)
{
    paused_call = call == paused_call ? nullptr : paused_call;
}

static const shoal_method methods[] = {
    {"/u",
     {.type = &shoal__tf__enqueue_request__descriptor,
      .on_message = echo_message,
      .on_half_close = finish_call}},
    {"/s", {.streaming = true, .on_message = echo_message, .on_half_close = finish_call}},
    {"/p",
     {.streaming = true,
      .provide_buffer = shoal_incoming_provide_buffer,
      .on_message = echo_and_pause,
      .on_half_close = finish_call,
      .on_end = on_pausing_call_end}},
};

static void send_frames(uv_loop_t *loop, int fd, const uint8_t *data, const uint8_t *end)
{
    while (end - data >= 4) {
        uint8_t frame[9 + UINT8_MAX] = {
            [2] = data[0], [3] = data[1] & 0x0F, [4] = data[2], [8] = data[3]};
        size_t payload_bytes = shoal_min((size_t)data[0], (size_t)(end - data) - 4);
        memcpy(frame + 9, data + 4, payload_bytes);
        send(fd, frame, 9 + payload_bytes, MSG_NOSIGNAL);
        if (data[1] & THEN_RESUME) {
            resume_paused_call();
        }
        if (data[1] & THEN_RUN_LOOP) {
            uv_run(loop, UV_RUN_NOWAIT);
        }
        data += 4 + payload_bytes;
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size_bytes)
{
    uv_loop_t loop;
    int fds[2];
    shoal_service *service;
    const shoal_service_options options = {.methods = methods,
                                           .method_count = SHOAL_COUNT_OF(methods)};
    require(uv_loop_init(&loop) == 0 &&
            socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds) == 0 &&
            shoal_service_new(&loop, &options, &service, nullptr) == SHOAL_OK);
    shoal_service_adopt(service, fds[0]);
    send(fds[1], preamble, sizeof preamble - 1, MSG_NOSIGNAL);
    send_frames(&loop, fds[1], data, data + size_bytes);

    uv_run(&loop, UV_RUN_NOWAIT);
    shoal_service_close(service);
    uv_run(&loop, UV_RUN_NOWAIT);
    close(fds[1]);
    uv_run(&loop, UV_RUN_DEFAULT);
    require(uv_loop_close(&loop) == 0 && paused_call == nullptr &&
            shoal_pool_get_used_bytes() == 0);
    return 0;
}
