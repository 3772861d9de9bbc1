/* Shoal's calls implemented with MPI. MPI aborts the job on any error, so no result is checked. */
#include "library.h"

#include <mpi.h>

#include "base/macros.h"

/* Below this size, MPI lets members of a rooted call return before the others have entered it,
 * whereas Shoal's calls confirm that all members took part. A barrier makes them comparable. */
#define CONFIRMED_BELOW_BYTES (64 * SHOAL_KIB)

static MPI_Datatype get_mpi_type(shoal_dtype dtype)
{
    switch (dtype) {
    case SHOAL_FLOAT32:
        return MPI_FLOAT;
    case SHOAL_FLOAT64:
        return MPI_DOUBLE;
    case SHOAL_INT32:
        return MPI_INT32_T;
    case SHOAL_INT64:
        return MPI_INT64_T;
    case SHOAL_UINT8:
        return MPI_UINT8_T;
    case SHOAL_UINT64:
        return MPI_UINT64_T;
    default:
        return MPI_DATATYPE_NULL;
    }
}

static MPI_Op get_mpi_op(shoal_op op)
{
    return op == SHOAL_SUM ? MPI_SUM : op == SHOAL_MAX ? MPI_MAX : MPI_OP_NULL;
}

static void confirm_small_call(const shoal_group_call *call, size_t block_count)
{
    if (block_count * call->count * shoal_dtype_size(call->dtype) < CONFIRMED_BELOW_BYTES) {
        MPI_Barrier(MPI_COMM_WORLD);
    }
}

static shoal_code run_call(const shoal_benchmark_target *target, const shoal_group_call *call,
                           shoal_error *)
{
    MPI_Comm world = MPI_COMM_WORLD;
    MPI_Datatype type = get_mpi_type(call->dtype);
    MPI_Op op = get_mpi_op(call->op);
    int count = (int)call->count;
    int root = (int)call->root;
    const void *in = call->in == call->out ? MPI_IN_PLACE : call->in;
    switch (call->kind) {
    case SHOAL_ALLREDUCE:
        MPI_Allreduce(in, call->out, count, type, op, world);
        break;
    case SHOAL_REDUCE:
        MPI_Reduce(target->rank == call->root ? in : call->in, call->out, count, type, op, root,
                   world);
        confirm_small_call(call, 1);
        break;
    case SHOAL_BROADCAST:
        MPI_Bcast(call->out, count, type, root, world);
        confirm_small_call(call, 1);
        break;
    case SHOAL_ALLGATHER:
        MPI_Allgather(in, count, type, call->out, count, type, world);
        break;
    case SHOAL_REDUCE_SCATTER:
        MPI_Reduce_scatter_block(in, call->out, count, type, op, world);
        break;
    case SHOAL_GATHER:
        MPI_Gather(in, count, type, call->out, count, type, root, world);
        confirm_small_call(call, target->size);
        break;
    case SHOAL_SCATTER:
        MPI_Scatter(in, count, type, call->out, count, type, root, world);
        confirm_small_call(call, target->size);
        break;
    case SHOAL_ALLTOALL:
        MPI_Alltoall(in, count, type, call->out, count, type, world);
        break;
    case SHOAL_SEND:
        MPI_Send(in, count, type, root, 0, world);
        break;
    case SHOAL_RECEIVE:
        MPI_Recv(call->out, count, type, root, 0, world, MPI_STATUS_IGNORE);
        break;
    default:
        MPI_Barrier(world);
    }
    return SHOAL_OK;
}

shoal_code library_open(shoal_benchmark_target *out, shoal_error *)
{
    int rank = 0;
    int size = 0;
    MPI_Init(nullptr, nullptr);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    *out =
        (shoal_benchmark_target){.rank = (uint32_t)rank, .size = (uint32_t)size, .run = run_call};
    return SHOAL_OK;
}

void library_close(shoal_benchmark_target *)
{
    MPI_Finalize();
}
