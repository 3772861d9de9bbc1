/* The named blocking calls, as wrappers around shoal_group_run. */
#include <shoal/group.h>

#define RUN_CALL(...) shoal_group_run(group, &(shoal_group_call){__VA_ARGS__}, outcome, error)

shoal_code shoal_allreduce(shoal_group *group, const void *in, void *out, size_t count,
                           shoal_dtype dtype, shoal_op op, shoal_outcome *outcome,
                           shoal_error *error)
{
    return RUN_CALL(SHOAL_ALLREDUCE, dtype, op, .in = in, .out = out, .count = count);
}

shoal_code shoal_reduce(shoal_group *group, const void *in, void *out, size_t count,
                        shoal_dtype dtype, shoal_op op, uint32_t root, shoal_outcome *outcome,
                        shoal_error *error)
{
    return RUN_CALL(SHOAL_REDUCE, dtype, op, root, .in = in, .out = out, .count = count);
}

shoal_code shoal_broadcast(shoal_group *group, void *buffer, size_t size_bytes, uint32_t root,
                           shoal_outcome *outcome, shoal_error *error)
{
    return RUN_CALL(SHOAL_BROADCAST, SHOAL_UINT8, .root = root, .out = buffer, .count = size_bytes);
}

shoal_code shoal_broadcast_bytes(shoal_group *group, void **bytes, size_t *size_bytes,
                                 uint32_t root, shoal_outcome *outcome, shoal_error *error)
{
    shoal_outcome local_outcome;
    outcome = outcome != nullptr ? outcome : &local_outcome;
    shoal_code code = RUN_CALL(SHOAL_BROADCAST_BYTES, SHOAL_UINT8, .root = root, .in = *bytes,
                               .count = *size_bytes);
    if (code == SHOAL_OK && outcome->bytes != nullptr) {
        *bytes = outcome->bytes;
        *size_bytes = outcome->count;
    }
    return code;
}

shoal_code shoal_barrier(shoal_group *group, shoal_outcome *outcome, shoal_error *error)
{
    return RUN_CALL(.kind = SHOAL_BARRIER);
}

shoal_code shoal_sync(shoal_group *group, const shoal_state *states, size_t state_count,
                      shoal_outcome *outcome, shoal_error *error)
{
    return RUN_CALL(SHOAL_SYNC, .states = states, .count = state_count);
}

shoal_code shoal_allgather(shoal_group *group, const void *in, void *out, size_t count,
                           shoal_dtype dtype, shoal_outcome *outcome, shoal_error *error)
{
    return RUN_CALL(SHOAL_ALLGATHER, dtype, .in = in, .out = out, .count = count);
}

shoal_code shoal_reduce_scatter(shoal_group *group, const void *in, void *out, size_t count,
                                shoal_dtype dtype, shoal_op op, shoal_outcome *outcome,
                                shoal_error *error)
{
    return RUN_CALL(SHOAL_REDUCE_SCATTER, dtype, op, .in = in, .out = out, .count = count);
}

shoal_code shoal_gather(shoal_group *group, const void *in, void *out, size_t count,
                        shoal_dtype dtype, uint32_t root, shoal_outcome *outcome,
                        shoal_error *error)
{
    return RUN_CALL(SHOAL_GATHER, dtype, .root = root, .in = in, .out = out, .count = count);
}

shoal_code shoal_scatter(shoal_group *group, const void *in, void *out, size_t count,
                         shoal_dtype dtype, uint32_t root, shoal_outcome *outcome,
                         shoal_error *error)
{
    return RUN_CALL(SHOAL_SCATTER, dtype, .root = root, .in = in, .out = out, .count = count);
}

shoal_code shoal_alltoall(shoal_group *group, const void *in, void *out, size_t count,
                          shoal_dtype dtype, shoal_outcome *outcome, shoal_error *error)
{
    return RUN_CALL(SHOAL_ALLTOALL, dtype, .in = in, .out = out, .count = count);
}

shoal_code shoal_send(shoal_group *group, const void *buffer, size_t size_bytes, uint32_t peer,
                      uint64_t tag, shoal_error *error)
{
    shoal_outcome *outcome = nullptr;
    return RUN_CALL(SHOAL_SEND, SHOAL_UINT8, .root = peer, .in = buffer, .count = size_bytes,
                    .tag = tag);
}

shoal_code shoal_receive(shoal_group *group, void *buffer, size_t size_bytes, uint32_t peer,
                         uint64_t tag, shoal_outcome *outcome, shoal_error *error)
{
    return RUN_CALL(SHOAL_RECEIVE, SHOAL_UINT8, .root = peer, .out = buffer, .count = size_bytes,
                    .tag = tag);
}
