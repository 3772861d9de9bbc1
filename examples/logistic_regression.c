/* Logistic regression by batch gradient descent, on an elastic group.
 *
 *     shoal run -n 2:4 -- logistic_regression [--steps N] [--model FILE] [LIBSVM_FILE]
 *
 * Each member computes the gradient of its shard of the rows, an allreduce sums the gradients, and
 * all members take the same step. Kill a member at any time: the survivors reshard the rows and
 * continue, a replacement joins, and the final model equals that of a single process. Without
 * `shoal run`, the program is that single process. Without a file, it generates its data. */
#include <getopt.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include <shoal/shoal.h>

#include "dataset.h"

typedef struct settings {
    long steps;
    const char *model_path;
    const char *data_path;
} settings;

typedef struct model {
    long step;
    size_t count; /* A weight for each feature, and then the bias. */
    double *weights;
    double *sums; /* The gradient, and then the loss, so that one allreduce carries both. */
} model;

/* Sums the gradient and the loss over shard `rank` of `size` shards of the rows. */
static void sum_shard_gradient(model *state, const dataset *data, uint32_t rank, uint32_t size)
{
    size_t bias = state->count - 1;
    for (size_t i = 0; i <= state->count; i++) {
        state->sums[i] = 0;
    }
    const row *end = data->rows + data->row_count * (rank + 1) / size;
    for (const row *x = data->rows + data->row_count * rank / size; x < end; x++) {
        double score = state->weights[bias];
        for (size_t i = x->first; i < x->end; i++) {
            score += state->weights[data->features[i].index] * data->features[i].value;
        }
        double margin = x->label * score;
        double slope = -x->label / (1 + exp(margin));
        for (size_t i = x->first; i < x->end; i++) {
            state->sums[data->features[i].index] += slope * data->features[i].value;
        }
        state->sums[bias] += slope;
        state->sums[state->count] += fmax(-margin, 0) + log1p(exp(-fabs(margin)));
    }
}

/* Returns a learning rate at which the loss always decreases: the inverse of a bound on its
 * curvature. */
static double compute_learning_rate(const dataset *data)
{
    double squares = (double)data->row_count;
    for (size_t i = 0; i < data->feature_count; i++) {
        squares += (double)data->features[i].value * data->features[i].value;
    }
    return 4 / squares;
}

/* Prints, on rank 0, the members that were lost or joined since the previous outcome. */
static void report_changes(const shoal_outcome *outcome, long step)
{
    if (outcome->rank != 0) {
        return;
    }
    for (uint32_t i = 0; i < outcome->lost_count; i++) {
        printf("step %ld: lost member %u, continuing with %u\n", step, outcome->lost[i],
               outcome->size);
    }
    for (uint32_t i = outcome->size - outcome->joined_count; i < outcome->size; i++) {
        printf("step %ld: member %u has joined, continuing with %u\n", step, outcome->members[i],
               outcome->size);
    }
}

static shoal_code train(shoal_group *group, model *state, const dataset *data, long steps,
                        shoal_error *error)
{
    /* The state that a joining member receives. */
    const shoal_state states[] = {
        {&state->step, sizeof state->step},
        {state->weights, state->count * sizeof *state->weights},
    };
    double learning_rate = compute_learning_rate(data);

    while (state->step < steps) {
        /* Members join here. If none is waiting, this sends nothing. */
        shoal_outcome outcome;
        shoal_code code = shoal_sync(group, states, 2, &outcome, error);
        if (code != SHOAL_OK) {
            return code;
        }
        report_changes(&outcome, state->step);

        /* The shard depends only on the view, so it is correct after any membership change. */
        sum_shard_gradient(state, data, outcome.rank, outcome.size);
        code = shoal_allreduce(group, state->sums, state->sums, state->count + 1, SHOAL_FLOAT64,
                               SHOAL_SUM, &outcome, error);
        if (code != SHOAL_OK) {
            return code;
        }
        report_changes(&outcome, state->step);

        /* The sums lack a lost member's rows. All survivors see the loss, and repeat the step. */
        if (outcome.lost_count > 0) {
            continue;
        }
        for (size_t i = 0; i < state->count; i++) {
            state->weights[i] -= learning_rate * state->sums[i];
        }
        if (outcome.rank == 0 && (state->step % 100 == 0 || state->step == steps - 1)) {
            printf("step %ld: loss %.6f in a group of %u\n", state->step,
                   state->sums[state->count] / (double)data->row_count, outcome.size);
        }
        state->step++;
    }
    return SHOAL_OK;
}

/* Writes one number per line: the weights by index, and then the bias. */
static bool save_model(const model *state, const char *path)
{
    FILE *file = fopen(path, "w");
    bool ok = file != nullptr;
    for (size_t i = 0; ok && i < state->count; i++) {
        ok = fprintf(file, "%.17g\n", state->weights[i]) > 0;
    }
    if (file == nullptr || fclose(file) != 0 || !ok) {
        perror(path);
        return false;
    }
    return true;
}

static bool run_member(model *state, const dataset *data, const settings *options)
{
    shoal_error error;
    shoal_group *group = nullptr;
    shoal_code code = shoal_group_open(nullptr, &group, &error);
    if (code == SHOAL_OK) {
        printf("member %u is pid %d\n", shoal_group_member(group), getpid());
        code = train(group, state, data, options->steps, &error);
    }

    /* Rank 0 saves the model. If it is lost before the barrier, the next rank 0 saves it. */
    bool saved = true;
    for (bool lost = true; code == SHOAL_OK && saved && lost && options->model_path != nullptr;) {
        shoal_outcome outcome = {};
        saved = shoal_group_rank(group) != 0 || save_model(state, options->model_path);
        code = shoal_barrier(group, &outcome, &error);
        lost = outcome.lost_count > 0;
    }
    shoal_group_close(group);

    /* SHOAL_CANCELLED means that the job removed this task, which is not a failure. */
    if (code != SHOAL_OK && code != SHOAL_CANCELLED) {
        fprintf(stderr, "%s\n", error.message);
        return false;
    }
    return saved;
}

static bool parse_settings(settings *options, int argc, char **argv)
{
    static const struct option long_options[] = {
        {"steps", required_argument, nullptr, 's'},
        {"model", required_argument, nullptr, 'm'},
        {},
    };
    *options = (settings){.steps = 1000};
    for (int option_char;
         (option_char = getopt_long(argc, argv, "", long_options, nullptr)) != -1;) {
        char *end = "";
        if (option_char == 's') {
            options->steps = strtol(optarg, &end, 10);
        } else if (option_char == 'm') {
            options->model_path = optarg;
        }
        if (option_char == '?' || *end != '\0' || options->steps < 1) {
            return false;
        }
    }
    options->data_path = argv[optind];
    return argc - optind <= 1;
}

int main(int argc, char **argv)
{
    settings options;
    if (!parse_settings(&options, argc, argv)) {
        fprintf(stderr, "usage: %s [--steps N] [--model FILE] [LIBSVM_FILE]\n", argv[0]);
        return 2;
    }
    setlinebuf(stdout);

    dataset data;
    bool ok = options.data_path ? dataset_read(&data, options.data_path) : dataset_generate(&data);
    model state = {.count = data.width + 1};
    state.weights = calloc(state.count, sizeof *state.weights);
    state.sums = calloc(state.count + 1, sizeof *state.sums);
    if (state.weights == nullptr || state.sums == nullptr) {
        perror("cannot allocate the model");
        ok = false;
    }
    ok = ok && run_member(&state, &data, &options);
    free(state.sums);
    free(state.weights);
    dataset_free(&data);
    return ok ? 0 : 1;
}
