/* The state shared by service.c, which runs the job on a loop, streams.c and held_messages.c, which
 * connect it to gRPC streams, and commit.c, which stores its record. */
#ifndef SHOAL_DRIVER_SERVICE_SERVICE_STATE_H
#define SHOAL_DRIVER_SERVICE_SERVICE_STATE_H

#include "control/auth_server.h"
#include "driver/job/job.h"
#include "driver/record/outbox.h"
#include "driver/record/record.h"
#include "driver/service/announcer.h"
#include "driver/service/service.h"
#include "driver/service/vouching.h"
#include "rpc/net/listener.h"

typedef struct shoal_driver_stream shoal_driver_stream;
typedef struct shoal_pending_callback shoal_pending_callback;

struct shoal_driver_stream {
    shoal_driver_service *service;
    shoal_call *call;

    /* At most one is set, from the accepted Join or Offer until the job ends the stream. */
    shoal_member_record *member;
    shoal_agent_record *agent;
    shoal_task *server;
    shoal_vouching_stream *voucher; /* Set while `agent` is. */

    bool is_agent;
    uint64_t unacknowledged_bytes; /* Of an agent's output. */
    bool awaits_end;               /* An owner's reply is due when the job ends. */
    struct shoal_driver_stream *prev, *next;
};

struct shoal_driver_service {
    shoal_job *job;
    shoal_secret secret;
    shoal_encryption encryption;
    ProtobufCBinaryData program;
    shoal_driver_callbacks callbacks;
    void *context;

    char address[SHOAL_ADDRESS_TEXT_BYTES];
    shoal_listener *listener;
    shoal_auth_server *rpc;
    shoal_driver_stream *streams;
    shoal_vouching_router vouching;
    bool output_paused;

    uv_timer_t timer;
    shoal_pending_callback *pending_callbacks;
    uint32_t reported_missing[SHOAL_ROLES_MAX]; /* As last passed to `on_missing_slots`. */
    bool has_ended;
    bool is_closed;

    shoal_event_writer *writer; /* Null if the job has no directory, or has ended. */
    uint64_t ended_wall_ms;
    uint64_t publish_at_ms;
    bool is_replaceable;
    char backend_message[SHOAL_ERROR_BYTES_MAX];

    shoal_record_store *store; /* Null if the job ends with its driver. */
    shoal_outbox outbox;
    shoal_driver_record_buffer record;
    uint64_t
        refresh_at_ms; /* When to store the record even if nothing but the clock has changed. */
    uint64_t term_check_at_ms;
    bool has_discarded_record;
    shoal_error deposal; /* Not OK once this driver must not act. */
    shoal_announcer *announcer;
};

/* ---- service.c ---- */

/* Arms the timer for the job's next deadline or pending callback. Call it after each call into
 * the job. */
void shoal_driver_service_schedule(shoal_driver_service *service);

void shoal_driver_service_queue_agent_joined(shoal_driver_service *service, const char *name);

/* Queues a message for the user. */
void shoal_driver_service_queue_notice(shoal_driver_service *service, shoal_log_level level,
                                       const char *text);

/* ---- commit.c ---- */

/* Restores the job from the store's previous record, if it has one, and begins the store's term. */
[[nodiscard]] shoal_code shoal_commit_begin_term(shoal_driver_service *service, shoal_error *error);

/* Runs `action` once the job's current state is stored, or at once if there is no store. */
void shoal_commit_hold(shoal_driver_service *service, shoal_held_action *action);

/* Stores the record if it is stale, which releases the actions that are held. */
void shoal_commit_flush(shoal_driver_service *service);

/* Returns whether this driver must not act any more. It may check the store for a successor. */
bool shoal_commit_is_deposed(shoal_driver_service *service);

/* Deposes this driver if a peer has seen a higher term, and then returns false. */
bool shoal_commit_check_peer_term(shoal_driver_service *service, uint64_t peer_term);

/* ---- held_messages.c ---- */

/* Each takes effect, in order, once the job's current state is stored. */
void shoal_stream_send_message(shoal_driver_stream *stream, const ProtobufCMessage *message);
void shoal_stream_send_status(shoal_driver_stream *stream, const shoal_error *status);

/* Ends the stream of a member or agent with `status`, and tells it not to reconnect. */
void shoal_stream_dismiss(shoal_driver_stream *stream, const shoal_error *status);

/* ---- streams.c ---- */

/* Creates `service->rpc` with the driver's methods. */
[[nodiscard]] shoal_code shoal_streams_serve(shoal_driver_service *service, uv_loop_t *loop,
                                             shoal_error *error);

/* The implementations of shoal_actions; `context` is the service. */
void shoal_streams_send(void *context, void *stream, const ProtobufCMessage *message);
void shoal_streams_detach(void *context, void *stream);
void shoal_streams_end(void *context, void *stream, const shoal_error *status);
void shoal_streams_admit(void *context, shoal_member_record *const *members, size_t count,
                         const Shoal__Admit *admit);

/* Sends OutputAck to each agent with unacknowledged output, unless output is paused. */
void shoal_streams_acknowledge_output(shoal_driver_service *service);

/* Replies to the STOP and WAIT commands that are waiting for the job to end. */
void shoal_streams_reply_to_waiters(shoal_driver_service *service);

/* shoal_streams_abandon ends every stream and suppresses its further events. Freeing is a
 * separate step, because a callback may close the service while a stream's event is being
 * handled. */
void shoal_streams_abandon(shoal_driver_service *service);
void shoal_streams_free(shoal_driver_service *service);

#endif
