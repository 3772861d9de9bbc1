/* Keeps a stream connected to its shard's primary. While the stream is opening, or has had no reply
 * for a while, it asks the job's servers where the primary is. */
#include <stdlib.h>

#include "base/error.h"
#include "client/eager_connection.h"

constexpr uint64_t POLL_DELAY_MS_MIN = 2;
constexpr uint64_t POLL_DELAY_MS_MAX = 250;
constexpr uint64_t FIRST_ANSWER_TIMEOUT_MS = 2000;

/* A client that has never had a context cannot tell, and so tries only briefly unless some server
 * confirms it. */
static bool may_be_replicated(const shoal_eager_stream *stream)
{
    const shoal_failover *failover = &stream->failover;
    bool is_plausible = failover->locator.peer_count > 1 || failover->is_job_replicated;
    return stream->is_replicated ||
           (stream->incarnation == 0 &&
            (failover->has_answer ||
             (is_plausible && failover->silence_ms < FIRST_ANSWER_TIMEOUT_MS)));
}

static void on_timer(uv_timer_t *timer);

static void schedule_check(shoal_eager_stream *stream, uint64_t delay_ms)
{
    stream->failover.delay_ms = delay_ms;
    uv_timer_start(&stream->failover.timer, on_timer, delay_ms, 0);
}

/* Adds up delays instead of reading a clock, so that a suspension of the client does not count. */
static void continue_opening(shoal_eager_stream *stream)
{
    shoal_failover *failover = &stream->failover;
    failover->silence_ms += failover->delay_ms;
    if (stream->is_replicated && failover->silence_ms >= stream->connect_timeout_ms) {
        shoal_error error;
        shoal_error_set(&error, SHOAL_UNAVAILABLE,
                        "neither the server at %s nor any other of its job has answered for %g s",
                        stream->target, (double)stream->connect_timeout_ms / 1000);
        shoal_eager_stream_fail(stream, &error);
        return;
    }
    schedule_check(stream,
                   shoal_min(failover->delay_ms + 1 + failover->delay_ms / 8, POLL_DELAY_MS_MAX));
    shoal_shard_locator_poll(&failover->locator);
    if (stream->call == nullptr) {
        shoal_eager_stream_connect(stream);
    }
}

static void on_timer(uv_timer_t *timer)
{
    shoal_eager_stream *stream = SHOAL_CONTAINER_OF(timer, shoal_eager_stream, failover.timer);
    shoal_failover *failover = &stream->failover;
    if (stream->pipeline.state == SHOAL_PIPELINE_OPENING) {
        continue_opening(stream);
        return;
    }
    if (failover->is_waiting && failover->checked_reply_count == stream->reply_count) {
        shoal_shard_locator_poll(&failover->locator);
    } else {
        shoal_shard_locator_stop(&failover->locator);
    }
    failover->is_waiting = stream->pipeline.head != nullptr;
    failover->checked_reply_count = stream->reply_count;
    schedule_check(stream, POLL_DELAY_MS_MAX);
}

static void on_location(shoal_shard_locator *locator, bool has_moved)
{
    shoal_eager_stream *stream = SHOAL_CONTAINER_OF(locator, shoal_eager_stream, failover.locator);
    stream->failover.silence_ms = 0;
    stream->failover.has_answer = true;
    if (has_moved) {
        shoal_eager_stream_close_channel(stream);
        shoal_pipeline_on_interruption(&stream->pipeline);
        schedule_check(stream, POLL_DELAY_MS_MIN);
        shoal_eager_stream_connect(stream);
    }
}

void shoal_failover_init(shoal_eager_stream *stream)
{
    shoal_shard_locator_init(&stream->failover.locator, stream->loop, stream->target, on_location);
    uv_timer_init(stream->loop, &stream->failover.timer);
    stream->failover.is_job_replicated = getenv(SHOAL_REPLICAS_VARIABLE) != nullptr;
}

void shoal_failover_watch(shoal_eager_stream *stream)
{
    stream->failover.silence_ms = 0;
    if (stream->is_replicated || stream->incarnation == 0) {
        schedule_check(stream, POLL_DELAY_MS_MAX);
    } else {
        shoal_failover_stop(stream);
    }
}

void shoal_failover_stop(shoal_eager_stream *stream)
{
    uv_timer_stop(&stream->failover.timer);
    shoal_shard_locator_stop(&stream->failover.locator);
    stream->failover.has_answer = false;
}

void shoal_failover_handle_error(shoal_eager_stream *stream, const shoal_error *status)
{
    shoal_failover *failover = &stream->failover;
    if (status->code != SHOAL_UNAVAILABLE || !may_be_replicated(stream)) {
        shoal_eager_stream_fail(stream, status);
        return;
    }
    failover->has_answer = false;
    bool is_first_error = failover->delay_ms == POLL_DELAY_MS_MAX && failover->silence_ms == 0;
    if (stream->pipeline.state == SHOAL_PIPELINE_OPEN || is_first_error) {
        shoal_pipeline_on_interruption(&stream->pipeline);
        failover->silence_ms = 0;
        schedule_check(stream, POLL_DELAY_MS_MIN);
        shoal_shard_locator_poll(&failover->locator);
    }
}

void shoal_eager_stream_set_peers(shoal_eager_stream *stream, const char *const *targets,
                                  size_t target_count, size_t own_index)
{
    shoal_shard_locator_set_peers(&stream->failover.locator, targets, target_count, own_index + 1);
}
