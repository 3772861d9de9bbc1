/* Parses the input as a GraphDef and runs it as a TF1 graph on the native kernels, as a server
 * does. Its nodes may call the functions of its library. */
#include <semaphore.h>
#include <string.h>

#include "fuzz/fuzz.h"
#include "rpc/protobuf/unpack.h"
#include "server/executor/execution.h"
#include "server/executor/thread_pool.h"
#include "server/kernels/variable.h"
#include "server/tensorflow/fallback.h"

/* A graph may loop or block indefinitely. Cancellation after this timeout must end the run. */
constexpr uint64_t RUN_TIMEOUT_MS = 10;

typedef struct graph_run {
    shoal_loop_task task;
    shoal_client_context client;
    shoal_operator call;
    shoal_request_context request_context;
    shoal_op_execution execution;
} graph_run;

static shoal_worker_env env = {
    .kernel_env.device = "/job:ps/replica:0/task:0/device:CPU:0",
    .device.job = "ps",
    .cluster = &(shoal_cluster){}, /* Empty, so that no connection is opened. */
};
static shoal_loop *loop;
static shoal_channel_cache channel_cache;
static uv_timer_t deadline;
static sem_t finished;

static void init_timer(void *)
{
    uv_timer_init(shoal_loop_get_uv(loop), &deadline);
}

static void init_globals(void)
{
    require(shoal_loop_start("fuzz", &loop, nullptr) == SHOAL_OK);
    require(shoal_thread_pool_new(1, &env.thread_pool, nullptr) == SHOAL_OK);
    require(shoal_rendezvous_new(&env.rendezvous, nullptr) == SHOAL_OK);
    require(shoal_fallback_new("/nonexistent", &env.kernel_env.fallback, nullptr) == SHOAL_OK);
    shoal_loop_call(loop, init_timer, nullptr);
    sem_init(&finished, 0, 0);
    shoal_pool_set_limit(SHOAL_MIB);
}

static void on_timeout(uv_timer_t *timer)
{
    shoal_request_context_failf(timer->data, SHOAL_CANCELLED, "the run timed out");
}

static void on_run_done(shoal_op_execution *execution)
{
    uv_timer_stop(&deadline);
    require(execution->request_context->cancellables == nullptr &&
            execution->request_context->allocated_bytes == 0);
    sem_post(&finished);
}

static void start_run(shoal_loop_task *task)
{
    graph_run *self = SHOAL_CONTAINER_OF(task, graph_run, task);
    static shoal_tensor *no_tensors[1];
    deadline.data = &self->request_context;
    uv_timer_start(&deadline, on_timeout, RUN_TIMEOUT_MS, 0);
    self->execution = (shoal_op_execution){.op = &self->call,
                                           .request_context = &self->request_context,
                                           .inputs = no_tensors,
                                           .outputs = no_tensors,
                                           .on_done = on_run_done};
    if (shoal_op_execution_start(&self->execution)) {
        on_run_done(&self->execution);
    }
}

static void run_graph(graph_run *self, const shoal_kernel_node *node)
{
    require(shoal_operator_init_call(&self->call, &self->client, node, nullptr) == SHOAL_OK);
    shoal_request_context_init(&self->request_context, loop, &channel_cache);
    self->request_context.client = &self->client;
    require(shoal_rendezvous_step_open(env.rendezvous, 1, &self->client,
                                       &self->request_context.step, nullptr) == SHOAL_OK);
    self->task.run = start_run;
    shoal_loop_post(loop, &self->task);
    while (sem_wait(&finished) != 0) {
    }
    shoal_rendezvous_step_close(self->request_context.step);
    shoal_operator_clear(&self->call);
}

static void register_and_run_graph(Shoal__Tf__GraphDef *graph)
{
    Shoal__Tf__OpDef signature = SHOAL__TF__OP_DEF__INIT;
    signature.name = "graph";
    Shoal__Tf__FunctionDef function = SHOAL__TF__FUNCTION_DEF__INIT;
    function.signature = &signature;
    function.n_node_def = graph->n_node;
    function.node_def = graph->node;

    graph_run self;
    require(shoal_variable_store_new(env.kernel_env.device, &env.kernel_env.variables, nullptr) ==
            SHOAL_OK);
    require(shoal_client_context_init(&self.client, &env, nullptr, false, nullptr) == SHOAL_OK);
    if (shoal_function_library_add(&self.client.library, &function, graph->library, true,
                                   nullptr) == SHOAL_OK) {
        run_graph(&self, &(shoal_kernel_node){.op = signature.name});
    }
    shoal_client_context_clear(&self.client);
    shoal_variable_store_free(env.kernel_env.variables);
}

/* File ops are covered by the checkpoint fuzz target. */
static bool uses_files(const uint8_t *data, size_t size_bytes)
{
    static const char *const ops[] = {"SaveV2", "RestoreV2", "MergeV2Checkpoints", "ShoalSave",
                                      "ShoalRestore"};
    for (size_t i = 0; i < SHOAL_COUNT_OF(ops); i++) {
        if (memmem(data, size_bytes, ops[i], strlen(ops[i])) != nullptr) {
            return true;
        }
    }
    return false;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size_bytes)
{
    if (loop == nullptr) {
        init_globals();
    }
    shoal_proto_arena arena = {};
    Shoal__Tf__GraphDef *graph;
    if (!uses_files(data, size_bytes) &&
        shoal_proto_unpack(&shoal__tf__graph_def__descriptor, data, size_bytes, &arena, &graph,
                           nullptr) == SHOAL_OK) {
        register_and_run_graph(graph);
    }
    shoal_proto_arena_clear(&arena);
    require(shoal_pool_get_used_bytes() == 0);
    return 0;
}
