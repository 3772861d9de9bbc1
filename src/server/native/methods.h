/* The native engine's gRPC handlers. A handler's `context` is the shoal_io_thread, except after a
 * shoal_start_* handler has attached a shoal_server_request to the call. */
#ifndef SHOAL_SERVER_NATIVE_METHODS_H
#define SHOAL_SERVER_NATIVE_METHODS_H

#include "rpc/grpc/service.h"
#include "server/executor/operator.h"
#include "server/native/request.h"

#define SHOAL_NO_COORDINATION_MESSAGE \
    "the native engine has no coordination service" SHOAL_USE_TENSORFLOW_HINT

/* Returns the methods of an engine. Those of a replicated one pass through its shard's gate. */
const shoal_method *shoal_get_native_methods(bool is_replicated, size_t *count);

typedef void shoal_call_handler(shoal_call *call, void *context);
typedef void shoal_message_handler(shoal_call *call, void *context, shoal_message *message);

/* eager_service.c */
shoal_message_handler shoal_serve_create_context;
shoal_message_handler shoal_serve_update_context;
shoal_message_handler shoal_serve_keep_alive;
shoal_message_handler shoal_serve_wait_queue_done;
shoal_message_handler shoal_serve_close_context;
shoal_call_handler shoal_start_component_function;
shoal_message_handler shoal_serve_component_function;

/* enqueue.c */
shoal_call_handler shoal_start_enqueue;
shoal_message_handler shoal_serve_enqueue;
shoal_call_handler shoal_close_enqueue;

/* worker_service.c */
shoal_message_handler shoal_serve_get_status;
shoal_call_handler shoal_start_recv_tensor;
shoal_message_handler shoal_serve_recv_tensor;

/* graph_service.c */
shoal_message_handler shoal_serve_create_session;
shoal_message_handler shoal_serve_delete_session;
shoal_message_handler shoal_serve_register_graph;
shoal_message_handler shoal_serve_deregister_graph;
shoal_call_handler shoal_start_run_graph;
shoal_message_handler shoal_serve_run_graph;
shoal_message_handler shoal_serve_cleanup_graph;
shoal_message_handler shoal_serve_cleanup_all;

/* Finishes `call` with an empty message if `code` is SHOAL_OK, and otherwise with `error`. */
void shoal_reply_with_status(shoal_call *call, shoal_code code, const shoal_error *error);

/* Returns the attributes of this task's device. They borrow `name`. */
Shoal__Tf__DeviceAttributes shoal_make_device_attributes(const shoal_worker_env *env,
                                                         const char *name);

/* Makes the eager context `id` the client of `request`, and returns it. If it does not exist, fails
 * the request and returns nullptr. `is_native` is whether Shoal's client sent the request. */
shoal_eager_context *shoal_server_request_bind_context(shoal_server_request *request, uint64_t id,
                                                       bool is_native);

/* The code for a request of TensorFlow that names state which this server does not have. */
shoal_code shoal_get_lost_state_code(const shoal_io_thread *io_thread);

#endif
