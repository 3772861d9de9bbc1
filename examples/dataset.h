/* Labelled rows of sparse features, for the logistic regression example. */
#ifndef DATASET_H
#define DATASET_H

#include <stddef.h>
#include <stdint.h>

typedef struct feature {
    uint32_t index;
    float value;
} feature;

typedef struct row {
    double label; /* 1 or -1. */
    size_t first; /* The row's features are those in [first, end). */
    size_t end;
} row;

typedef struct dataset {
    row *rows;
    size_t row_count;
    feature *features;
    size_t feature_count;
    size_t width; /* One more than the highest index. */
} dataset;

/* Reads a LIBSVM file, whose lines are "LABEL INDEX:VALUE ...". There may be two distinct labels,
 * and the greater is the positive class. On failure, prints the cause to stderr. */
bool dataset_read(dataset *data, const char *path);

/* Generates deterministic rows that a linear model fits fairly well. */
bool dataset_generate(dataset *data);

/* Frees the rows and features, also after a failed read. */
void dataset_free(dataset *data);

#endif
