/* Runs the request pipeline through every short event sequence and many long random ones, against a
 * model of a server that replies to each request with its index. */
#include "check.h"
#include "rpc/grpc/request_pipeline.h"
#include "seeded_random.h"

constexpr size_t REQUESTS_MAX = 4096;

typedef enum pipeline_event {
    PUSH,
    PUSH_CHAIN, /* A request whose completion pushes another. */
    OPEN,
    REPLY,
    FAIL,
    EVENT_COUNT,
} pipeline_event;

typedef struct request {
    shoal_pipeline_entry entry;
    bool pushes_on_completion;
    unsigned stream; /* The number of the stream that must carry it. */
    unsigned send_count;
    unsigned completion_count;
} request;

static struct {
    shoal_request_pipeline pipeline;
    request requests[REQUESTS_MAX];
    size_t pushed_count;
    size_t completed_count;

    unsigned stream_count; /* Streams opened so far. */
    bool has_stream;
    bool is_open;
    size_t received[REQUESTS_MAX]; /* The indices of the requests that the server received. */
    size_t received_count;
    size_t answered_count;
    shoal_error failure;
} model;

static size_t get_index(const shoal_pipeline_entry *entry)
{
    return (size_t)((const request *)entry - model.requests);
}

static void push_request(bool pushes_on_completion)
{
    request *pushed = &model.requests[model.pushed_count++];
    *pushed = (request){.pushes_on_completion = pushes_on_completion,
                        .stream = model.stream_count + !model.has_stream};
    shoal_pipeline_push(&model.pipeline, &pushed->entry);
    assert_true(model.has_stream);
    assert_int_equal(pushed->send_count, model.is_open);
}

static void open_stream(shoal_request_pipeline *)
{
    assert_false(model.has_stream);
    model.has_stream = true;
    model.stream_count++;
    model.received_count = model.answered_count = 0;
}

static void send_request(shoal_request_pipeline *, shoal_pipeline_entry *entry)
{
    request *sent = &model.requests[get_index(entry)];
    assert_true(model.is_open);
    assert_int_equal(sent->stream, model.stream_count);
    assert_int_equal(sent->send_count++, 0);
    assert_int_equal(sent->completion_count, 0);
    model.received[model.received_count++] = get_index(entry);
}

static void complete_request(shoal_request_pipeline *, shoal_pipeline_entry *entry,
                             shoal_message *reply, const shoal_error *failure)
{
    request *completed = &model.requests[get_index(entry)];
    assert_int_equal(get_index(entry), model.completed_count++);
    assert_int_equal(completed->completion_count++, 0);
    if (reply != nullptr) {
        assert_null(failure);
        assert_int_equal(reply->size_bytes, get_index(entry));
    } else {
        assert_ptr_equal(failure, &model.failure);
    }
    /* Poisons the entry, as freeing it would. */
    entry->next = (shoal_pipeline_entry *)&model.failure;
    if (completed->pushes_on_completion) {
        push_request(false);
    }
}

static void apply_event(pipeline_event event)
{
    if (event == PUSH || event == PUSH_CHAIN) {
        push_request(event == PUSH_CHAIN);
    } else if (event == OPEN && model.has_stream && !model.is_open) {
        model.is_open = true;
        shoal_pipeline_on_open(&model.pipeline);
        assert_int_equal(model.received_count, model.pushed_count - model.completed_count);
    } else if (event == REPLY) {
        bool expected = model.is_open && model.answered_count < model.received_count;
        size_t completed_count = model.completed_count;
        shoal_message reply = {.size_bytes = expected ? model.received[model.answered_count++] : 0};
        assert_int_equal(shoal_pipeline_on_reply(&model.pipeline, &reply), expected);
        assert_int_equal(model.completed_count, completed_count + expected);
    } else if (event == FAIL) {
        size_t pushed_count = model.pushed_count;
        model.has_stream = model.is_open = false;
        shoal_pipeline_on_failure(&model.pipeline, &model.failure);
        assert_int_equal(model.completed_count, pushed_count);
        assert_int_equal(model.has_stream, model.pushed_count > pushed_count);
    }
}

static void begin_sequence(void)
{
    static const shoal_pipeline_ops ops = {open_stream, send_request, complete_request};
    model.pipeline = (shoal_request_pipeline){.ops = &ops};
    model.pushed_count = model.completed_count = model.stream_count = 0;
    model.has_stream = model.is_open = false;
}

static void end_sequence(void)
{
    apply_event(FAIL);
    apply_event(FAIL);
    assert_int_equal(model.completed_count, model.pushed_count);
}

TEST(invariants_hold_for_every_sequence_of_seven_events)
{
    constexpr size_t LENGTH = 7;
    size_t sequence_count = 1;
    for (size_t i = 0; i < LENGTH; i++) {
        sequence_count *= EVENT_COUNT;
    }
    for (size_t sequence = 0; sequence < sequence_count; sequence++) {
        begin_sequence();
        for (size_t i = 0, digits = sequence; i < LENGTH; i++, digits /= EVENT_COUNT) {
            apply_event((pipeline_event)(digits % EVENT_COUNT));
        }
        end_sequence();
    }
}

TEST(invariants_hold_for_long_random_sequences)
{
    for (unsigned iteration = 0; iteration < 200; iteration++) {
        seed_random(iteration);
        begin_sequence();
        for (size_t i = 0; i < REQUESTS_MAX / 2; i++) {
            apply_event(get_random_below(1 + iteration) == 0
                            ? FAIL
                            : (pipeline_event)get_random_below(FAIL));
        }
        end_sequence();
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(invariants_hold_for_every_sequence_of_seven_events),
        cmocka_unit_test(invariants_hold_for_long_random_sequences),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
