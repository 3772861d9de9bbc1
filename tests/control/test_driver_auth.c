/* The driver runs a command only after a valid handshake. The client here is written without
 * auth_client.h, so that it can introduce one fault into each handshake. */
#include <signal.h>

#include "check.h"
#include "control/auth_protocol.h"
#include "driver/service/service.h"
#include "proto/control.pb-c.h"
#include "rpc/grpc/channel.h"
#include "rpc/oneof.h"

typedef enum handshake_fault {
    FAULT_NONE,
    FAULT_NO_HELLO,
    FAULT_SECOND_HELLO,
    FAULT_SHORT_NONCE,
    FAULT_NO_PROOF,
    FAULT_REFLECTED_PROOF,
    FAULT_WRONG_ROLE_PROOF,
    FAULT_REPLAYED_PROOF,
    FAULT_OVERSIZED_MESSAGE,
} handshake_fault;

/* A client that sends the STOP command. */
typedef struct owner_client {
    handshake_fault fault;
    shoal_auth_handshake handshake;
    bool has_reply;
    bool has_ended;
    shoal_code code;
} owner_client;

static shoal_secret secret;
static uint8_t recorded_proof[SHOAL_PROOF_BYTES];

static void send_hello(shoal_call *call, owner_client *self)
{
    static uint8_t oversized_nonce[SHOAL_MIB];
    Shoal__Hello hello;
    shoal_auth_make_hello(&self->handshake, &hello);
    hello.nonce.len -= self->fault == FAULT_SHORT_NONCE;
    if (self->fault == FAULT_OVERSIZED_MESSAGE) {
        hello.nonce = (ProtobufCBinaryData){sizeof oversized_nonce, oversized_nonce};
    }
    shoal_call_send(call, &SHOAL_FROM_OWNER(HELLO, hello, &hello).base);
}

static void send_stop(shoal_call *call, ProtobufCBinaryData proof)
{
    Shoal__Command command = SHOAL__COMMAND__INIT;
    command.verb = SHOAL__COMMAND__VERB__STOP;
    command.proof = proof;
    shoal_call_send(call, &SHOAL_FROM_OWNER(COMMAND, command, &command).base);
}

static void answer_challenge(shoal_call *call, owner_client *self,
                             const Shoal__Challenge *challenge)
{
    ProtobufCBinaryData proof;
    shoal_error error;
    shoal_auth_role role =
        self->fault == FAULT_WRONG_ROLE_PROOF ? SHOAL_AUTH_MEMBER : SHOAL_AUTH_OWNER;
    assert_ok(
        shoal_auth_answer_challenge(&self->handshake, &secret, role, challenge, &proof, &error),
        &error);
    if (self->fault == FAULT_SECOND_HELLO) {
        memcpy(recorded_proof, proof.data, proof.len);
        send_hello(call, self);
    } else if (self->fault == FAULT_REPLAYED_PROOF) {
        send_stop(call, (ProtobufCBinaryData){sizeof recorded_proof, recorded_proof});
    } else if (self->fault == FAULT_NO_PROOF) {
        send_stop(call, (ProtobufCBinaryData){});
    } else {
        send_stop(call, self->fault == FAULT_REFLECTED_PROOF ? challenge->proof : proof);
    }
}

static void on_message(shoal_call *call, void *context, shoal_message *received)
{
    owner_client *self = context;
    const Shoal__ToOwner *message = received->proto;
    if (message->message_case == SHOAL__TO_OWNER__MESSAGE_CHALLENGE) {
        answer_challenge(call, self, message->challenge);
    } else {
        assert_contains(message->reply->status, "\"state\":\"stopped\"");
        self->has_reply = true;
    }
}

static void on_end(shoal_call *, void *context, const shoal_error *status)
{
    owner_client *self = context;
    self->has_ended = true;
    self->code = status->code;
}

static shoal_code request_stop(uv_loop_t *loop, shoal_channel *channel, handshake_fault fault)
{
    static const shoal_call_callbacks callbacks = {.type = &shoal__to_owner__descriptor,
                                                   .streaming = true,
                                                   .on_message = on_message,
                                                   .on_end = on_end};
    owner_client self = {.fault = fault};
    shoal_call *call;
    shoal_error error;
    shoal_call_options options = {
        .path = shoal_owner_protocol.path, .callbacks = &callbacks, .context = &self};
    assert_ok(shoal_channel_start_call(channel, &options, &call, &error), &error);
    if (fault == FAULT_NO_HELLO) {
        /* A proof that is valid for the all-zero nonces of a stream without Hello. */
        shoal_secret_compute_proof(&secret, "owner", self.handshake.nonces,
                                   sizeof self.handshake.nonces, self.handshake.proof);
        send_stop(call, (ProtobufCBinaryData){SHOAL_PROOF_BYTES, self.handshake.proof});
    } else {
        send_hello(call, &self);
    }
    while (!self.has_ended) {
        uv_run(loop, UV_RUN_ONCE);
    }
    assert_int_equal(self.has_reply, self.code == SHOAL_OK);
    return self.code;
}

static void on_job_ended(void *context, const shoal_job_result *result)
{
    *(int *)context = result->exit_status;
}

TEST(only_a_fresh_proof_for_the_owner_role_is_accepted)
{
    uv_loop_t loop;
    assert_int_equal(uv_loop_init(&loop), 0);
    secret = shoal_secret_from_text("secret");
    shoal_job_spec spec = {.roles = {{"worker", 1, 1, 0, false}},
                           .role_count = 1,
                           .heartbeat_timeout_ms = SHOAL_HEARTBEAT_TIMEOUT_MS,
                           .timeout_ms = SHOAL_TIMEOUT_MS,
                           .start_timeout_ms = SHOAL_START_TIMEOUT_MS};
    int exit_status = -1;
    shoal_driver_service_options options = {.spec = &spec,
                                            .listen = "127.0.0.1:0",
                                            .secret = secret,
                                            .callbacks.on_ended = on_job_ended,
                                            .context = &exit_status};
    shoal_driver_service *service;
    shoal_channel *channel;
    shoal_error error;
    assert_ok(shoal_driver_service_open(&loop, &options, &service, &error), &error);
    assert_ok(
        shoal_channel_new(&loop, shoal_driver_service_get_address(service), 0, &channel, &error),
        &error);

    for (handshake_fault fault = FAULT_NO_HELLO; fault < FAULT_OVERSIZED_MESSAGE; fault++) {
        assert_int_equal(request_stop(&loop, channel, fault), SHOAL_UNAUTHENTICATED);
    }
    assert_int_equal(request_stop(&loop, channel, FAULT_OVERSIZED_MESSAGE),
                     SHOAL_RESOURCE_EXHAUSTED);
    assert_int_equal(exit_status, -1);
    assert_int_equal(request_stop(&loop, channel, FAULT_NONE), SHOAL_OK);
    assert_int_equal(exit_status, 128 + SIGTERM);

    shoal_channel_close(channel);
    shoal_driver_service_close(service);
    uv_run(&loop, UV_RUN_DEFAULT);
    assert_int_equal(uv_loop_close(&loop), 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(only_a_fresh_proof_for_the_owner_role_is_accepted),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
