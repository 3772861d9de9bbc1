/* The report: a self-contained HTML page that embeds the job's status and events as JSON and
 * renders them with a script. */
#ifndef SHOAL_DRIVER_MONITOR_REPORT_H
#define SHOAL_DRIVER_MONITOR_REPORT_H

#include <stdint.h>
#include <stdio.h>

/* The report keeps the latest events, and samples of the whole run at a resolution that halves
 * whenever the array is full. */
constexpr size_t SHOAL_REPORT_EVENTS_MAX = 32768;
constexpr size_t SHOAL_REPORT_SAMPLES_MAX = 600;

typedef struct shoal_throughput_sample {
    uint64_t time_ms;
    double calls_per_s;
    double bytes_per_s;
} shoal_throughput_sample;

/* Initialize with `= {}`. */
typedef struct shoal_report {
    char *events[SHOAL_REPORT_EVENTS_MAX]; /* Ring buffer of owned JSON strings. */
    size_t event_count;                    /* The total ever added, including overwritten ones. */
    shoal_throughput_sample samples[SHOAL_REPORT_SAMPLES_MAX];
    size_t sample_count;
    unsigned halvings;           /* Each sample is the mean of 2^halvings inputs. */
    uint64_t last_sample_weight; /* The number of inputs in the last sample so far. */
} shoal_report;

/* Takes ownership of `event`, a JSON string from malloc. */
void shoal_report_add_event(shoal_report *report, char *event);
void shoal_report_add_sample(shoal_report *report, const shoal_throughput_sample *sample);

/* Writes the page to `file`. `status` is JSON text. The caller checks `file` for errors. */
void shoal_report_write(const shoal_report *report, const char *status, FILE *file);

void shoal_report_destroy(shoal_report *report);

#endif
