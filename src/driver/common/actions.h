/* The side effects of the driver's state machines. The service implements them over gRPC; the
 * tests and the simulator implement them in memory. */
#ifndef SHOAL_DRIVER_COMMON_ACTIONS_H
#define SHOAL_DRIVER_COMMON_ACTIONS_H

#include <shoal/error.h>

#include "base/log.h"
#include "proto/agent.pb-c.h"
#include "proto/member.pb-c.h"
#include "rpc/oneof.h"

typedef struct shoal_task shoal_task;
typedef struct shoal_member_record shoal_member_record;

/* The kinds of event, named as in the event log; see docs/monitoring.md. */
typedef enum shoal_event_kind {
    SHOAL_EVENT_AGENT_JOINED,
    SHOAL_EVENT_AGENT_GONE,
    SHOAL_EVENT_LACKING,
    SHOAL_EVENT_RUNNING,
    SHOAL_EVENT_TASK_STARTED,
    SHOAL_EVENT_TASK_ENDED,
    SHOAL_EVENT_RESTARTING,
    SHOAL_EVENT_DATA_LOST,
    SHOAL_EVENT_PROMOTED,
    SHOAL_EVENT_COPY_FAILED,
    SHOAL_EVENT_REPLICATED,
    SHOAL_EVENT_RESTARTS_EXHAUSTED,
    SHOAL_EVENT_MEMBER_JOINED,
    SHOAL_EVENT_MEMBER_GONE,
    SHOAL_EVENT_MEMBER_EVICTED,
    SHOAL_EVENT_SPARE_READY,
    SHOAL_EVENT_SPARE_PROMOTED,
    SHOAL_EVENT_VIEW,
    SHOAL_EVENT_LATE,
    SHOAL_EVENT_SCALED,
    SHOAL_EVENT_SUSPENDED,
    SHOAL_EVENT_RESUMED,
    SHOAL_EVENT_STOPPING,
    SHOAL_EVENT_TAKEOVER,
} shoal_event_kind;

typedef struct shoal_event {
    shoal_event_kind kind;
    shoal_log_level level;  /* Levels above SHOAL_LOG_DEBUG are also shown to the user. */
    const shoal_task *task; /* The task concerned, or null. */
    const char *text;
    const char *agent_name; /* Set for SHOAL_EVENT_AGENT_GONE. */
} shoal_event;

/* An action must not call back into the state machine, and its arguments are valid only during
 * the call. `stream` is the opaque handle that was passed in when the member or agent connected. It
 * is null for one that is detached (driver/job/takeover.h), and the action then has no effect. */
typedef struct shoal_actions {
    void (*send)(void *context, void *stream, const ProtobufCMessage *message);

    /* Sends `admit` to each of the `count` members, with Admit.member set to the receiver's id.
     * This is separate from `send` so that the view is serialized once: a copy per member would
     * take memory quadratic in the group's size. */
    void (*admit)(void *context, shoal_member_record *const *members, size_t count,
                  const Shoal__Admit *admit);

    /* Ends `stream` with `status`. The caller must not pass its member or agent record to the
     * state machine again. */
    void (*end_stream)(void *context, void *stream, const shoal_error *status);

    void (*record_event)(void *context, const shoal_event *event);
    void *context;

    /* Drops `stream`, whose peer may reconnect. As after `end_stream`, its record is no longer
     * passed with its events. Needed only if the job's `driver_timeout_ms` is not 0. */
    void (*detach_stream)(void *context, void *stream);
} shoal_actions;

/* Formats an event's text and passes the event to `actions->record_event`. `task` may be null. */
void shoal_actions_record_event(const shoal_actions *actions, shoal_event_kind kind,
                                shoal_log_level level, const shoal_task *task, const char *format,
                                ...) SHOAL_PRINTF(5, 6);

#endif
