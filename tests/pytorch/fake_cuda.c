/* A fake of the CUDA runtime and NCCL, for LD_PRELOAD, on which PyTorch's NCCL group runs without a
 * GPU. It has two devices in host memory, runs no kernels and reduces no data. A collective is
 * pending until all ranks have made it or its communicator is aborted. The ranks must be forked
 * from one process. A function omits the trailing parameters that it ignores. */
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum {
    CUDA_ERROR_NOT_READY = 600,
    NCCL_IN_PROGRESS = 7
};
enum {
    DEVICE_COUNT = 2,
    RANK_COUNT_MAX = 4,
    COMMUNICATOR_COUNT_MAX = 16
};
enum {
    POLL_MICROSECONDS = 1000
};

typedef struct {
    atomic_int connected_count;
    atomic_int call_counts[RANK_COUNT_MAX];
} shared_communicator;

typedef struct {
    shared_communicator *shared;
    int rank;
    int size;
    atomic_bool is_aborted;
} communicator;

/* A stream or an event: the last collective that it waits for. */
typedef struct {
    communicator *communicator;
    int call_count;
} dependency;

typedef struct {
    int index;
    char padding[124];
} unique_id;

static struct {
    atomic_int communicator_count;
    shared_communicator communicators[COMMUNICATOR_COUNT_MAX];
} *shared;

static thread_local int current_device;
static dependency default_stream;

[[gnu::constructor]] static void map_shared_state(void)
{
    shared =
        mmap(nullptr, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
}

static dependency *get_stream(dependency *stream)
{
    return stream ? stream : &default_stream;
}

static bool is_complete(const dependency *target)
{
    const communicator *owner = target->communicator;
    for (int rank = 0; owner && !owner->is_aborted && rank < owner->size; rank++) {
        if (owner->shared->call_counts[rank] < target->call_count) {
            return false;
        }
    }
    return true;
}

/* Defines a function that evaluates `expression` and returns success. */
#define DEFINE_FAKE(signature, expression) \
    int signature                          \
    {                                      \
        (void)(expression);                \
        return 0;                          \
    }

/* ---- CUDA ---- */

DEFINE_FAKE(cuDevicePrimaryCtxGetState(int, unsigned *, int *is_active), *is_active = 1)
DEFINE_FAKE(cudaGetDeviceCount(int *count), *count = DEVICE_COUNT)
DEFINE_FAKE(cudaGetDevice(int *device), *device = current_device)
DEFINE_FAKE(cudaSetDevice(int device), current_device = device)
DEFINE_FAKE(cudaGetDeviceProperties(), 0)
DEFINE_FAKE(cudaGetLastError(), 0)
DEFINE_FAKE(cudaMalloc(void **pointer, size_t size), *pointer = calloc(1, size))
DEFINE_FAKE(cudaHostAlloc(void **pointer, size_t size), *pointer = calloc(1, size))
DEFINE_FAKE(cudaPointerGetAttributes(int *memory_type), *memory_type = 0)
DEFINE_FAKE(cudaMemcpyAsync(void *target, const void *source, size_t size),
            memmove(target, source, size))
DEFINE_FAKE(cudaDeviceGetStreamPriorityRange(int *lowest, int *highest),
            (*lowest = 0, *highest = -1))
DEFINE_FAKE(cudaStreamCreateWithPriority(dependency **stream), *stream = calloc(1, sizeof **stream))
DEFINE_FAKE(cudaStreamIsCapturing(dependency *, int *status), *status = 0)
DEFINE_FAKE(cudaStreamGetCaptureInfo(dependency *, int *status), *status = 0)
DEFINE_FAKE(cudaThreadExchangeStreamCaptureMode(), 0)
DEFINE_FAKE(cudaEventCreateWithFlags(dependency **event), *event = calloc(1, sizeof **event))
DEFINE_FAKE(cudaEventDestroy(dependency *event), free(event))
DEFINE_FAKE(cudaEventRecord(dependency *event, dependency *stream), *event = *get_stream(stream))
DEFINE_FAKE(cudaEventRecordWithFlags(dependency *event, dependency *stream),
            *event = *get_stream(stream))

int cudaEventQuery(const dependency *event)
{
    return is_complete(event) ? 0 : CUDA_ERROR_NOT_READY;
}

int cudaStreamWaitEvent(dependency *stream, const dependency *event)
{
    if (!is_complete(event)) {
        *get_stream(stream) = *event;
    }
    return 0;
}

int cudaStreamSynchronize(dependency *stream)
{
    while (!is_complete(get_stream(stream))) {
        usleep(POLL_MICROSECONDS);
    }
    return 0;
}

/* ---- NCCL ---- */

DEFINE_FAKE(ncclGetUniqueId(unique_id *id), id->index = shared->communicator_count++)
DEFINE_FAKE(ncclCommUserRank(const communicator *self, int *rank), *rank = self->rank)
DEFINE_FAKE(ncclCommCount(const communicator *self, int *size), *size = self->size)
DEFINE_FAKE(ncclCommAbort(communicator *self), self->is_aborted = true)
DEFINE_FAKE(ncclCommFinalize(), 0)
DEFINE_FAKE(ncclCommDestroy(), 0)

int ncclCommInitRankConfig(communicator **out, int size, unique_id id, int rank)
{
    communicator *self = *out = malloc(sizeof *self);
    *self = (communicator){.shared = &shared->communicators[id.index], .rank = rank, .size = size};
    self->shared->connected_count++;
    return NCCL_IN_PROGRESS;
}

int ncclCommGetAsyncError(const communicator *self, int *result)
{
    *result = self->shared->connected_count < self->size ? NCCL_IN_PROGRESS : 0;
    return 0;
}

int ncclAllReduce(const void *, void *, size_t, int, int, communicator *self, dependency *stream)
{
    *get_stream(stream) = (dependency){self, ++self->shared->call_counts[self->rank]};
    return 0;
}
