#include "dataset.h"

#include <ctype.h>
#include <errno.h>
#include <float.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

/* The model has a weight for every index up to the highest. */
#define INDEX_MAX 100000000
#define STRINGIFY(number) #number
#define STRINGIFY_VALUE(number) STRINGIFY(number)

#define BYTE_ORDER_MARK "\xef\xbb\xbf"
#define SPACES " \t\f\v"

#define GENERATED_ROWS 60000
#define GENERATED_WIDTH 100

/* Ensures capacity for one more element. The capacity is implicit: it doubles whenever `count`
 * reaches a power of two. */
static void *grow_array(void *array, size_t count, size_t element_bytes)
{
    return (count & (count - 1)) != 0 ? array : reallocarray(array, 2 * count + 1, element_bytes);
}

static bool add_feature(dataset *data, uint32_t index, double value)
{
    feature *features = grow_array(data->features, data->feature_count, sizeof *features);
    if (features == nullptr) {
        return false;
    }
    data->features = features;
    features[data->feature_count++] = (feature){index, (float)value};
    data->width = index < data->width ? data->width : (size_t)index + 1;
    return true;
}

/* Adds a row with the features added since the previous row. */
static bool add_row(dataset *data, double label)
{
    row *rows = grow_array(data->rows, data->row_count, sizeof *rows);
    if (rows == nullptr) {
        return false;
    }
    size_t first = data->row_count == 0 ? 0 : rows[data->row_count - 1].end;
    data->rows = rows;
    rows[data->row_count++] = (row){label, first, data->feature_count};
    return true;
}

typedef struct reader {
    dataset *data;
    const char *path;
    size_t line_number;
    double labels[2]; /* The distinct labels so far. */
    size_t label_count;
} reader;

static bool report_error(const reader *in, const char *token, const char *message)
{
    fprintf(stderr, "%s:%zu: \"%.60s\" %s\n", in->path, in->line_number, token, message);
    return false;
}

static bool parse_number(const char *text, double *out)
{
    char *end = nullptr;
    *out = strtod(text, &end);
    return end != text && *end == '\0' && fabs(*out) <= FLT_MAX;
}

static bool read_label(reader *in, const char *token, double *label)
{
    if (!parse_number(token, label)) {
        return report_error(in, token, "is not a label: each line starts with a number");
    }
    for (size_t i = 0; i < in->label_count; i++) {
        if (in->labels[i] == *label) {
            return true;
        }
    }
    if (in->label_count == 2) {
        return report_error(in, token, "is a third label, and this model has two classes");
    }
    in->labels[in->label_count++] = *label;
    return true;
}

static bool read_feature(reader *in, const char *token)
{
    char *colon = nullptr;
    unsigned long long index = strtoull(token, &colon, 10);
    double value = 0;
    if (!isdigit((unsigned char)*token) || *colon != ':' || !parse_number(colon + 1, &value)) {
        return report_error(in, token, "is not INDEX:VALUE with a finite value, such as 7:0.5");
    }
    if (index > INDEX_MAX) {
        return report_error(in, token,
                            "has an index over the limit of " STRINGIFY_VALUE(INDEX_MAX));
    }
    return add_feature(in->data, (uint32_t)index, value) ||
           report_error(in, token, "does not fit in memory");
}

static bool read_line(reader *in, char *line)
{
    in->line_number++;
    if (strncmp(line, BYTE_ORDER_MARK, strlen(BYTE_ORDER_MARK)) == 0) {
        line += strlen(BYTE_ORDER_MARK);
    }
    line[strcspn(line, "#\n")] = '\0';
    char *rest = nullptr;
    const char *first = strtok_r(line, SPACES, &rest);
    if (first == nullptr) {
        return true;
    }
    double label = 0;
    if (!read_label(in, first, &label)) {
        return false;
    }
    for (const char *token; (token = strtok_r(nullptr, SPACES, &rest)) != nullptr;) {
        if (strncasecmp(token, "qid:", strlen("qid:")) != 0 && !read_feature(in, token)) {
            return false;
        }
    }
    return add_row(in->data, label) || report_error(in, first, "does not fit in memory");
}

/* `text` comes from getline, so it may hold several lines that end in a lone carriage return. */
static bool read_lines(reader *in, char *text, size_t length)
{
    if (strlen(text) != length) {
        fprintf(stderr, "%s is not UTF-8 text: is it compressed, or UTF-16?\n", in->path);
        return false;
    }
    do {
        if (!read_line(in, strsep(&text, "\r"))) {
            return false;
        }
    } while (text != nullptr && *text != '\n');
    return true;
}

bool dataset_read(dataset *data, const char *path)
{
    *data = (dataset){};
    FILE *file = fopen(path, "re");
    if (file == nullptr) {
        perror(path);
        return false;
    }
    reader in = {.data = data, .path = path};
    char *text = nullptr;
    size_t capacity = 0;
    bool ok = true;
    for (ssize_t length; ok && (length = getline(&text, &capacity, file)) >= 0;) {
        ok = read_lines(&in, text, (size_t)length);
    }
    if (ok && (!feof(file) || data->row_count == 0)) {
        fprintf(stderr, "%s: %s\n", path, feof(file) ? "there are no rows" : strerror(errno));
        ok = false;
    }
    free(text);
    fclose(file);

    double threshold = in.label_count == 2 ? fmin(in.labels[0], in.labels[1]) : 0;
    for (size_t i = 0; i < data->row_count; i++) {
        data->rows[i].label = data->rows[i].label > threshold ? 1 : -1;
    }
    return ok;
}

bool dataset_generate(dataset *data)
{
    *data = (dataset){};
    unsigned short seed[3] = {1, 2, 3};
    double true_weights[GENERATED_WIDTH];
    for (size_t i = 0; i < GENERATED_WIDTH; i++) {
        true_weights[i] = 8 * erand48(seed) - 4;
    }
    bool ok = true;
    while (ok && data->row_count < GENERATED_ROWS) {
        double score = 0;
        for (uint32_t index = 0; ok && index < GENERATED_WIDTH; index++) {
            if (erand48(seed) < 0.25) {
                double value = 2 * erand48(seed) - 1;
                score += true_weights[index] * value;
                ok = add_feature(data, index, value);
            }
        }
        ok = ok && add_row(data, erand48(seed) < 1 / (1 + exp(-score)) ? 1 : -1);
    }
    if (!ok) {
        perror("generating rows");
    }
    return ok;
}

void dataset_free(dataset *data)
{
    free(data->rows);
    free(data->features);
}
