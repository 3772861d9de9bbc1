#include "launch/client/submitter_voucher.h"

#include <stdlib.h>
#include <string.h>

#include "control/auth_client.h"
#include "control/voucher.h"
#include "rpc/net/loop.h"
#include "rpc/oneof.h"

constexpr uint64_t HANDSHAKE_TIMEOUT_MS = 10000;
constexpr uint64_t RECONNECT_INTERVAL_MS = 1000;

struct shoal_submitter_voucher {
    char driver_address[SHOAL_HOST_PORT_TEXT_BYTES];
    shoal_secret secret;
    shoal_encryption encryption;
    shoal_loop *loop;
    uv_timer_t reconnect_timer;
    shoal_auth_client stream;
};

static shoal_code send_open(void *context, ProtobufCBinaryData proof, shoal_error *error)
{
    shoal_submitter_voucher *voucher = context;
    shoal_voucher_addresses addresses;
    SHOAL_TRY(shoal_voucher_list_addresses(&addresses, error));
    Shoal__FromVouchingClient__Open open = SHOAL__FROM_VOUCHING_CLIENT__OPEN__INIT;
    open.proof = proof;
    open.host_addresses = addresses.items;
    open.n_host_addresses = addresses.count;
    shoal_auth_client_send(&voucher->stream, &SHOAL_FROM_VOUCHING_CLIENT(OPEN, open, &open).base);
    shoal_auth_client_set_timeout(&voucher->stream, 0);
    return SHOAL_OK;
}

static shoal_code on_message(void *context, shoal_message *received, shoal_error *error)
{
    shoal_submitter_voucher *voucher = context;
    const Shoal__ToVouchingClient *message = received->proto;
    if (message->message_case != SHOAL__TO_VOUCHING_CLIENT__MESSAGE_QUERY) {
        return shoal_fail(error, SHOAL_UNAVAILABLE, "protocol error: unexpected message '%s'",
                          shoal_envelope_get_field_name(&message->base));
    }
    char text[SHOAL_USER_NAME_BYTES];
    Shoal__OwnerReply reply = shoal_voucher_answer_query(message->query, text);
    shoal_auth_client_send(&voucher->stream,
                           &SHOAL_FROM_VOUCHING_CLIENT(REPLY, reply, &reply).base);
    return SHOAL_OK;
}

static void connect_to_driver(uv_timer_t *timer);

static void on_end(void *context, const shoal_error *)
{
    shoal_submitter_voucher *voucher = context;
    uv_timer_start(&voucher->reconnect_timer, connect_to_driver, RECONNECT_INTERVAL_MS, 0);
}

static void connect_to_driver(uv_timer_t *timer)
{
    static const shoal_auth_client_callbacks callbacks = {send_open, on_message, on_end};
    shoal_submitter_voucher *voucher = timer->data;
    const shoal_auth_client_options options = {.protocol = &shoal_vouching_protocol,
                                               .address = voucher->driver_address,
                                               .secret = voucher->secret,
                                               .encryption = voucher->encryption,
                                               .timeout_ms = HANDSHAKE_TIMEOUT_MS,
                                               .callbacks = &callbacks,
                                               .context = voucher};
    shoal_error error;
    if (shoal_auth_client_open(&voucher->stream, timer->loop, &options, &error) != SHOAL_OK) {
        on_end(voucher, &error);
    }
}

static void open_handles(void *context)
{
    shoal_submitter_voucher *voucher = context;
    uv_timer_init(shoal_loop_get_uv(voucher->loop), &voucher->reconnect_timer);
    voucher->reconnect_timer.data = voucher;
    connect_to_driver(&voucher->reconnect_timer);
}

shoal_code shoal_submitter_voucher_start(const shoal_job_record *job, shoal_submitter_voucher **out,
                                         shoal_error *error)
{
    shoal_submitter_voucher *voucher = calloc(1, sizeof *voucher);
    if (voucher == nullptr) {
        return shoal_fail_memory(error, "a voucher");
    }
    memcpy(voucher->driver_address, job->driver_address, sizeof voucher->driver_address);
    voucher->secret = shoal_secret_from_text(job->secret);
    voucher->encryption = job->encryption;
    shoal_code code = shoal_loop_start("shoal-voucher", &voucher->loop, error);
    if (code != SHOAL_OK) {
        free(voucher);
        return code;
    }
    shoal_loop_call(voucher->loop, open_handles, voucher);
    *out = voucher;
    return SHOAL_OK;
}

static void close_handles(void *context)
{
    shoal_submitter_voucher *voucher = context;
    shoal_auth_client_close(&voucher->stream);
    uv_close((uv_handle_t *)&voucher->reconnect_timer, nullptr);
}

void shoal_submitter_voucher_stop(shoal_submitter_voucher *voucher)
{
    if (voucher != nullptr) {
        shoal_loop_call(voucher->loop, close_handles, voucher);
        shoal_loop_stop(voucher->loop);
        free(voucher);
    }
}
