#include "launch/backends/slurm/gres.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/text.h"

/* Counts saturate at this value, which exceeds every limit and cannot overflow when squared. */
constexpr uint64_t COUNT_MAX = 1 << 20;

static uint64_t parse_count(const char **text)
{
    char *end;
    uint64_t count = strtoull(*text, &end, 10);
    *text = end;
    return shoal_min(count, COUNT_MAX);
}

/* Returns the number of values in ranges such as "[1-3,7]", and advances `*text` past them. */
static uint64_t count_range_values(const char **text)
{
    uint64_t count = 0;
    do {
        char *end;
        uint64_t first = strtoull(*text + 1, &end, 10);
        uint64_t last = *end == '-' ? strtoull(end + 1, &end, 10) : first;
        count = shoal_min(count + shoal_min(last - first, COUNT_MAX) + 1, COUNT_MAX);
        *text = end;
    } while (**text == ',');
    return count;
}

/* Returns the number of hosts in a list such as "a7,b[1-2]n[1-3,7]", which a space ends. */
static uint64_t count_hosts(const char *text)
{
    uint64_t total = 0;
    do {
        uint64_t count = 1;
        for (text += strcspn(text, "[, "); *text == '['; text += strcspn(text, "[, ")) {
            count *= count_range_values(&text);
            count = shoal_min(count, COUNT_MAX);
        }
        total += count;
    } while (*text++ == ',');
    return total;
}

/* Returns the number of GPUs in a list such as "gpu:a100:2(IDX:0,3),gpu(CNT:1),nic:1(IDX:0)". */
static uint32_t count_gpus(const char *text, bool *has_other_gres)
{
    uint64_t count = 0;
    for (const char *details; (details = strchr(text, '(')) != nullptr;) {
        const char *number = shoal_starts_with(details, "(CNT:")
                                 ? strchr(details, ':')
                                 : memrchr(text, ':', (size_t)(details - text));
        if (!shoal_starts_with(text, "gpu:") && !shoal_starts_with(text, "gpu(")) {
            *has_other_gres = true;
        } else if (number != nullptr) {
            number++;
            count += parse_count(&number);
        }
        text = details + strcspn(details, ")");
        text += strspn(text, "),");
    }
    return (uint32_t)shoal_min(count, COUNT_MAX);
}

/* Adds the nodes in a line such as "Nodes=n[1-2] CPU_IDs=0-3 Mem=400 GRES=gpu:2(IDX:0-1)". Ignores
 * other lines. */
static shoal_code add_nodes(const char *line, shoal_slurm_gres *out, shoal_error *error)
{
    line += strspn(line, " ");
    const char *gres = strstr(line, " GRES=");
    if (!shoal_starts_with(line, "Nodes=") || gres == nullptr) {
        return SHOAL_OK;
    }
    uint64_t node_count = count_hosts(line + strlen("Nodes="));
    if (node_count > SHOAL_SLURM_NODES_MAX - out->gpus.count) {
        return shoal_fail(error, SHOAL_RESOURCE_EXHAUSTED, "the allocation has more than %d nodes",
                          SHOAL_SLURM_NODES_MAX);
    }
    uint32_t gpu_count = count_gpus(gres + strlen(" GRES="), &out->has_other_gres);
    while (node_count-- > 0) {
        out->gpus.items[out->gpus.count++] = gpu_count;
    }
    return SHOAL_OK;
}

shoal_code shoal_slurm_gres_parse(FILE *details, const char *job_id, shoal_slurm_gres *out,
                                  shoal_error *error)
{
    *out = (shoal_slurm_gres){};
    shoal_code code = SHOAL_OK;
    bool is_own_record = false; /* The id of a job array selects the records of all its jobs. */
    char *line = nullptr;
    size_t capacity = 0;
    while (code == SHOAL_OK && getline(&line, &capacity, details) >= 0) {
        if (shoal_starts_with(line, "JobId=")) {
            const char *id = line + strlen("JobId=");
            is_own_record = shoal_starts_with(id, job_id) && id[strlen(job_id)] == ' ';
        } else if (is_own_record) {
            code = add_nodes(line, out, error);
        }
    }
    free(line);
    return code;
}

shoal_code shoal_slurm_gres_query(size_t node_count, shoal_slurm_gres *out, shoal_error *error)
{
    const char *job_id = getenv("SLURM_JOB_ID");
    if (job_id == nullptr) {
        return shoal_fail(error, SHOAL_FAILED_PRECONDITION, "Slurm has not set SLURM_JOB_ID");
    }
    /* NOLINTNEXTLINE(bugprone-command-processor, cert-env33-c): the command is a constant. */
    FILE *details = popen("exec scontrol --details show job \"$SLURM_JOB_ID\" 2>/dev/null", "re");
    if (details == nullptr) {
        return shoal_fail_errno(error, errno, "cannot run 'scontrol'");
    }
    shoal_code code = shoal_slurm_gres_parse(details, job_id, out, error);
    pclose(details);
    if (code == SHOAL_OK && out->gpus.count != node_count) {
        return shoal_fail(error, SHOAL_UNAVAILABLE,
                          "'scontrol --details show job %s' describes %zu nodes, expected %zu",
                          job_id, out->gpus.count, node_count);
    }
    return code;
}
