/* Measures the driver's cost per view change, with simulated members. In each cycle one member
 * fails and the others complete a recovery round, and then its replacement is admitted at a
 * sync: two view changes. Every outgoing message is serialized, as it would be for the network. */
#include <malloc.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/limits.h"
#include "driver/job/job.h"
#include "driver/members/member_record.h"

static constexpr uint32_t MEMBER_CHANGES =
    2000000; /* The group size times the number of view changes. */

typedef struct benchmark_state {
    shoal_job *job;
    uint32_t size;
    uint64_t epoch;
    shoal_member_record *members[SHOAL_MEMBERS_MAX];
    uint64_t messages;
    uint64_t bytes;
    bool tracks_memory;
    size_t peak_bytes;
    uint8_t packed[SHOAL_MEMBER_MESSAGE_BYTES_MAX];
} benchmark_state;

typedef struct view_change_cost {
    double us;
    double messages;
    double sent_kib;
    double memory_kib;
} view_change_cost;

static size_t get_allocated_bytes(void)
{
    struct mallinfo2 heap = mallinfo2();
    return heap.uordblks + heap.hblkhd;
}

static void on_send(void *context, void *stream, const ProtobufCMessage *message)
{
    benchmark_state *self = context;
    self->messages += stream != nullptr;
    self->bytes += protobuf_c_message_pack(message, self->packed);
    if (self->tracks_memory) {
        self->peak_bytes = shoal_max(self->peak_bytes, get_allocated_bytes());
    }
}

static void on_admit(void *context, shoal_member_record *const *members, size_t count,
                     const Shoal__Admit *admit)
{
    ((benchmark_state *)context)->messages += count - 1;
    on_send(context, members[0]->stream, &admit->base);
}

static void on_end(void *context, void *, const shoal_error *)
{
    ((benchmark_state *)context)->messages++;
}

static void on_record(void *context, const shoal_event *event)
{
    ((benchmark_state *)context)->epoch += event->kind == SHOAL_EVENT_VIEW;
}

static void exit_on_error(shoal_code code, const shoal_error *error)
{
    if (code != SHOAL_OK) {
        fprintf(stderr, "%s\n", error->message);
        exit(EXIT_FAILURE);
    }
}

static void join_member(benchmark_state *self, uint32_t index)
{
    Shoal__PeerAddress address = SHOAL__PEER_ADDRESS__INIT;
    address.tcp_address = "10.0.0.1:40000";
    address.unix_socket = "shoal-0123456789abcdef";
    address.host_name = "host";
    Shoal__Join join = SHOAL__JOIN__INIT;
    join.role = "worker";
    join.task_index = index;
    join.address = &address;
    shoal_error error;
    exit_on_error(
        shoal_job_on_member_join(self->job, 0, &join, self, true, &self->members[index], &error),
        &error);
}

static void send_reports_except(benchmark_state *self, uint32_t excluded_index,
                                Shoal__Report__Cause cause)
{
    Shoal__Report report = SHOAL__REPORT__INIT;
    report.cause = cause;
    report.epoch = self->epoch;
    report.entered = report.finished = self->epoch + 1;
    Shoal__FromMember message = SHOAL__FROM_MEMBER__INIT;
    message.message_case = SHOAL__FROM_MEMBER__MESSAGE_REPORT;
    message.report = &report;
    for (uint32_t i = 0; i < self->size; i++) {
        if (i != excluded_index) {
            shoal_job_on_member_message(self->job, 0, self->members[i], &message);
        }
    }
}

static void replace_member(benchmark_state *self, uint32_t index)
{
    shoal_job_on_member_disconnect(self->job, 0, self->members[index]);
    send_reports_except(self, index, SHOAL__REPORT__CAUSE__BLOCKED);
    join_member(self, index);
    send_reports_except(self, index, SHOAL__REPORT__CAUSE__AT_SYNC);
}

static view_change_cost measure_view_change(uint32_t size)
{
    static benchmark_state self;
    self.size = size;
    shoal_job_spec spec = {.roles = {{"worker", 1, size, 0, false}},
                           .role_count = 1,
                           .elastic = true,
                           .slot_supply = SHOAL_SLOTS_NONE,
                           .heartbeat_timeout_ms = SHOAL_HEARTBEAT_TIMEOUT_MS,
                           .timeout_ms = SHOAL_TIMEOUT_MS,
                           .start_timeout_ms = SHOAL_START_TIMEOUT_MS,
                           .gather_ms = SHOAL_GATHER_MS};
    shoal_error error;
    exit_on_error(
        shoal_job_new(&spec, &(shoal_actions){on_send, on_admit, on_end, on_record, &self, nullptr},
                      0, &self.job, &error),
        &error);
    size_t empty_bytes = get_allocated_bytes();
    for (uint32_t i = 0; i < size; i++) {
        join_member(&self, i);
    }
    self.epoch = self.messages = self.bytes = self.peak_bytes = 0;

    uint32_t cycles = MEMBER_CHANGES / size / 2;
    uint64_t start_ns = shoal_now_ns();
    for (uint32_t i = 0; i < cycles; i++) {
        replace_member(&self, i * 7 % size);
    }
    double changes = (double)self.epoch;
    view_change_cost measured = {(double)(shoal_now_ns() - start_ns) / 1000 / changes,
                                 (double)self.messages / changes,
                                 (double)self.bytes / 1024 / changes, 0};

    self.tracks_memory = true;
    replace_member(&self, 0);
    self.tracks_memory = false;
    measured.memory_kib = (double)(self.peak_bytes - empty_bytes) / 1024;
    shoal_job_free(self.job);
    return measured;
}

static void print_row(const char *name, view_change_cost row)
{
    printf("%-12s %10.1f %10.1f %10.1f %12.1f\n", name, row.us, row.messages, row.sent_kib,
           row.memory_kib);
}

int main(void)
{
    printf("%-12s %10s %10s %10s %12s\n", "Members", "Time, us", "Messages", "Sent, KiB",
           "Memory, KiB");
    view_change_cost small = measure_view_change(100);
    view_change_cost large = measure_view_change(1000);
    print_row("100", small);
    print_row("1000", large);
    print_row("4096", measure_view_change(SHOAL_MEMBERS_MAX));
    print_row("1000 / 100", (view_change_cost){large.us / small.us, large.messages / small.messages,
                                               large.sent_kib / small.sent_kib,
                                               large.memory_kib / small.memory_kib});
    printf("n log n would be %.1f times as much.\n", 10 * log(1000) / log(100));
    return 0;
}
