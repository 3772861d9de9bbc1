#include "control/auth_client.h"

#include "base/error.h"

static shoal_code handle_challenge(shoal_auth_client *client, const Shoal__Challenge *challenge,
                                   shoal_error *error)
{
    const shoal_auth_client_options *options = &client->options;
    ProtobufCBinaryData proof;
    SHOAL_TRY(shoal_auth_answer_challenge(&client->handshake, &options->secret,
                                          options->protocol->role, challenge, &proof, error));
    client->is_authenticated = true;
    return options->callbacks->on_authenticated(options->context, proof, error);
}

static shoal_code handle_message(shoal_auth_client *client, shoal_message *message,
                                 shoal_error *error)
{
    const Shoal__Challenge *challenge = shoal_envelope_get_handshake(message->proto);
    if (client->is_authenticated && challenge != nullptr) {
        return shoal_fail(error, SHOAL_UNAUTHENTICATED,
                          "handshake failed: received a second challenge");
    }
    if (client->is_authenticated) {
        return client->options.callbacks->on_message(client->options.context, message, error);
    }
    if (challenge == nullptr) {
        return shoal_fail(error, SHOAL_UNAUTHENTICATED,
                          "handshake failed: expected message 'challenge', received '%s'",
                          shoal_envelope_get_field_name(message->proto));
    }
    return handle_challenge(client, challenge, error);
}

static void end_stream(shoal_auth_client *client, const shoal_error *status)
{
    shoal_auth_client_close(client);
    client->options.callbacks->on_end(client->options.context, status);
}

static void on_message(shoal_call *, void *context, shoal_message *message)
{
    shoal_auth_client *client = context;
    shoal_error error;
    if (handle_message(client, message, &error) != SHOAL_OK && shoal_auth_client_is_open(client)) {
        end_stream(client, &error);
    }
}

/* Under TLS both sides have already proved the secret. Otherwise the HMAC handshake starts. */
static void on_start(shoal_call *call, void *context)
{
    shoal_auth_client *client = context;
    const shoal_auth_client_options *options = &client->options;
    if (!shoal_call_is_encrypted(call)) {
        Shoal__Hello hello;
        shoal_auth_make_hello(&client->handshake, &hello);
        shoal_envelope_send_handshake(call, options->protocol->client_envelope, &hello.base);
        return;
    }
    client->is_authenticated = true;
    shoal_error error;
    if (options->callbacks->on_authenticated(options->context, (ProtobufCBinaryData){}, &error) !=
            SHOAL_OK &&
        shoal_auth_client_is_open(client)) {
        end_stream(client, &error);
    }
}

static void on_end(shoal_call *, void *context, const shoal_error *status)
{
    shoal_auth_client *client = context;
    client->call = nullptr;
    end_stream(client, status);
}

static shoal_code start_call(shoal_auth_client *client, shoal_error *error)
{
    const shoal_auth_client_options *options = &client->options;
    const shoal_call_options call_options = {.path = options->protocol->path,
                                             .callbacks = &client->call_callbacks,
                                             .context = client,
                                             .timeout_ms = options->timeout_ms,
                                             .wait_for_ready = options->wait_for_ready};
    return shoal_channel_start_call(client->channel, &call_options, &client->call, error);
}

shoal_code shoal_auth_client_open(shoal_auth_client *client, uv_loop_t *loop,
                                  const shoal_auth_client_options *options, shoal_error *error)
{
    const shoal_auth_protocol *protocol = options->protocol;
    *client = (shoal_auth_client){.options = *options,
                                  .call_callbacks = {.type = protocol->server_envelope,
                                                     .streaming = true,
                                                     .on_start = on_start,
                                                     .on_message = on_message,
                                                     .on_end = on_end}};
    SHOAL_TRY(shoal_channel_new(loop, options->address, protocol->server_envelope_bytes_max,
                                &client->channel, error));
    shoal_channel_set_encryption(client->channel, &options->secret, options->encryption);
    shoal_code code = start_call(client, error);
    if (code != SHOAL_OK) {
        shoal_auth_client_close(client);
    }
    return code;
}

bool shoal_auth_client_is_open(const shoal_auth_client *client)
{
    return client->call != nullptr;
}

bool shoal_auth_client_is_authenticated(const shoal_auth_client *client)
{
    return client->is_authenticated;
}

int shoal_auth_client_get_socket(const shoal_auth_client *client)
{
    return client->call != nullptr ? shoal_call_get_socket(client->call) : -1;
}

void shoal_auth_client_send(shoal_auth_client *client, const ProtobufCMessage *envelope)
{
    if (client->call != nullptr) {
        shoal_call_send(client->call, envelope);
    }
}

void shoal_auth_client_set_timeout(shoal_auth_client *client, uint64_t timeout_ms)
{
    if (client->call != nullptr) {
        shoal_call_set_timeout(client->call, timeout_ms);
    }
}

void shoal_auth_client_pause(shoal_auth_client *client)
{
    if (client->call != nullptr) {
        shoal_call_pause(client->call);
    }
}

void shoal_auth_client_resume(shoal_auth_client *client)
{
    if (client->call != nullptr) {
        shoal_call_resume(client->call);
    }
}

void shoal_auth_client_close(shoal_auth_client *client)
{
    if (client->call != nullptr) {
        shoal_call_abandon(client->call);
        client->call = nullptr;
    }
    shoal_channel_close(client->channel);
    client->channel = nullptr;
}
