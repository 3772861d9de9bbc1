#include "server/native/request.h"

#include <stdlib.h>
#include <string.h>

void shoal_server_request_attach(shoal_call *call, shoal_io_thread *io_thread, size_t size_bytes)
{
    shoal_server_request *request = io_thread->service != nullptr ? malloc(size_bytes) : nullptr;
    if (request == nullptr) {
        shoal_call_fail(call, SHOAL_RESOURCE_EXHAUSTED, "no memory for a request");
        shoal_call_abandon(call);
        return;
    }
    memset(request, 0, offsetof(shoal_server_request, context));
    memset(request + 1, 0, size_bytes - sizeof *request);
    request->io_thread = io_thread;
    request->call = call;
    shoal_request_context_init(&request->context, io_thread->loop, &io_thread->channel_cache);
    io_thread->request_count++;
    shoal_call_set_context(call, request);
}

void shoal_server_request_on_end(shoal_call *, void *context, const shoal_error *status)
{
    shoal_server_request *request = context;
    request->call = nullptr;
    if (request->is_processing) {
        shoal_request_context_failf(&request->context, SHOAL_CANCELLED,
                                    "a call to this task has ended: %s", status->message);
    } else {
        shoal_server_request_finish(request);
    }
}

void *shoal_server_request_begin(shoal_server_request *request,
                                 const ProtobufCMessageDescriptor *type,
                                 const shoal_message *message)
{
    request->is_processing = true;
    shoal_error error;
    shoal_code code = shoal_incoming_unpack(type, message, &request->incoming, &error);
    shoal_thread_gate *gate = &request->io_thread->gate;
    if (code == SHOAL_OK && gate->shard != nullptr && !request->is_stateless) {
        code = shoal_thread_gate_enter(gate, &error);
        request->is_in_gate = code == SHOAL_OK;
    }
    return shoal_request_context_check(&request->context, code, &error) ? request->incoming.proto
                                                                        : nullptr;
}

void *shoal_server_request_allocate(shoal_server_request *request, size_t count, size_t size_bytes)
{
    void *memory = shoal_proto_arena_allocate(&request->incoming.arena, count * size_bytes);
    if (memory == nullptr) {
        shoal_request_context_fail_memory(&request->context, "a request");
        return nullptr;
    }
    return memset(memory, 0, count * size_bytes);
}

shoal_code shoal_server_request_enter_step(shoal_server_request *request, int64_t id,
                                           shoal_error *error)
{
    shoal_code code =
        shoal_rendezvous_step_open(request->io_thread->engine_state->env.rendezvous, id,
                                   request->context.client, &request->owned_step, error);
    request->context.step = request->owned_step;
    return code;
}

void shoal_server_request_leave_step(shoal_server_request *request)
{
    if (request->owned_step != nullptr && request->context.has_failed) {
        shoal_rendezvous_step_abort(request->owned_step, &request->context.failure);
    }
    shoal_rendezvous_step_close(request->owned_step);
    request->owned_step = request->context.step = nullptr;
}

void shoal_server_request_respond(shoal_server_request *request, const ProtobufCMessage *response)
{
    shoal_request_context *request_context = &request->context;
    if (request->is_in_gate && request->call != nullptr) {
        shoal_thread_gate_hold_reply(&request->io_thread->gate, request->call);
    }
    if (!request_context->has_failed) {
        shoal_error error;
        shoal_code code = shoal_outgoing_send(&request->outgoing, request->call, response, &error);
        shoal_request_context_check(request_context, code, &error);
    }
    shoal_server_request_leave_step(request);
    shoal_outgoing_clear(&request->outgoing);
    shoal_incoming_clear(&request->incoming);
    if (request_context->client != nullptr) {
        shoal_object_release(&request_context->client->object);
        request_context->client = nullptr;
    }
    if (request->is_in_gate) {
        shoal_thread_gate_leave(&request->io_thread->gate);
    }
    request->is_processing = request->is_in_gate = false;
}

void shoal_server_request_finish(shoal_server_request *request)
{
    if (request->call != nullptr) {
        shoal_call_finish(request->call,
                          request->context.has_failed ? &request->context.failure : nullptr);
        shoal_call_abandon(request->call);
    }
    shoal_io_thread *io_thread = request->io_thread;
    free(request);
    shoal_io_thread_end_request(io_thread);
}
