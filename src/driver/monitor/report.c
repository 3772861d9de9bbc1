#include "driver/monitor/report.h"

#include <assert.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/macros.h"

/* page.html contains the placeholders @STYLE@, @DATA@ and @SCRIPT@, once each and in that order. */
static const unsigned char PAGE_TEMPLATE[] = {
#embed "page/page.html"
    , '\0'};

static const unsigned char PAGE_STYLE[] = {
#embed "page/page.css"
};

static const unsigned char PAGE_SCRIPT[] = {
#embed "page/page.js"
};

void shoal_report_add_event(shoal_report *report, char *event)
{
    char **slot = &report->events[report->event_count++ % SHOAL_REPORT_EVENTS_MAX];
    free(*slot);
    *slot = event;
}

static void blend_sample(shoal_throughput_sample *mean, const shoal_throughput_sample *sample,
                         double weight)
{
    mean->time_ms = sample->time_ms;
    mean->calls_per_s += (sample->calls_per_s - mean->calls_per_s) * weight;
    mean->bytes_per_s += (sample->bytes_per_s - mean->bytes_per_s) * weight;
}

static void halve_resolution(shoal_report *report)
{
    report->sample_count /= 2;
    for (size_t i = 0; i < report->sample_count; i++) {
        report->samples[i] = report->samples[2 * i];
        blend_sample(&report->samples[i], &report->samples[2 * i + 1], 0.5);
    }
    report->halvings++;
}

void shoal_report_add_sample(shoal_report *report, const shoal_throughput_sample *sample)
{
    if (report->sample_count > 0 && report->last_sample_weight < UINT64_C(1) << report->halvings) {
        report->last_sample_weight++;
        blend_sample(&report->samples[report->sample_count - 1], sample,
                     1 / (double)report->last_sample_weight);
        return;
    }
    if (report->sample_count == SHOAL_REPORT_SAMPLES_MAX) {
        halve_resolution(report);
    }
    report->samples[report->sample_count++] = *sample;
    report->last_sample_weight = 1;
}

/* Escapes "<", the only character that could end the enclosing script element. JSON has it only
 * inside strings, where the escape is valid. */
static void write_json(const char *json, FILE *file)
{
    while (*json != '\0') {
        size_t length = strcspn(json, "<");
        fwrite(json, 1, length, file);
        json += length;
        if (*json == '<') {
            fputs("\\u003c", file);
            json++;
        }
    }
}

/* Writes `rate` to two decimals in exponent notation, since a decimal point would depend on the
 * host program's locale. */
static void write_rate(double rate, FILE *file)
{
    fprintf(file, ",%.0fe-2", round(rate * 100));
}

static void write_data(const shoal_report *report, const char *status, FILE *file)
{
    size_t first = report->event_count - shoal_min(report->event_count, SHOAL_REPORT_EVENTS_MAX);
    fprintf(file, "{\"dropped\":%zu,\"status\":", first);
    write_json(status, file);
    fputs(",\"events\":[", file);
    for (size_t i = first; i < report->event_count; i++) {
        fputs(i > first ? ",\n" : "\n", file);
        write_json(report->events[i % SHOAL_REPORT_EVENTS_MAX], file);
    }
    fputs("],\"samples\":[", file);
    for (size_t i = 0; i < report->sample_count; i++) {
        fprintf(file, "%s[%" PRIu64, i > 0 ? "," : "", report->samples[i].time_ms);
        write_rate(report->samples[i].calls_per_s, file);
        write_rate(report->samples[i].bytes_per_s, file);
        fputc(']', file);
    }
    fputs("]}", file);
}

/* Writes `text` up to `placeholder`, which it must contain, and returns the text that follows. */
static const char *write_until(const char *text, const char *placeholder, FILE *file)
{
    const char *match = strstr(text, placeholder);
    assert(match != nullptr);
    fwrite(text, 1, (size_t)(match - text), file);
    return match + strlen(placeholder);
}

void shoal_report_write(const shoal_report *report, const char *status, FILE *file)
{
    const char *rest = write_until((const char *)PAGE_TEMPLATE, "@STYLE@", file);
    fwrite(PAGE_STYLE, 1, sizeof PAGE_STYLE, file);
    rest = write_until(rest, "@DATA@", file);
    write_data(report, status, file);
    rest = write_until(rest, "@SCRIPT@", file);
    fwrite(PAGE_SCRIPT, 1, sizeof PAGE_SCRIPT, file);
    fputs(rest, file);
}

void shoal_report_destroy(shoal_report *report)
{
    for (size_t i = 0; i < shoal_min(report->event_count, SHOAL_REPORT_EVENTS_MAX); i++) {
        free(report->events[i]);
    }
}
