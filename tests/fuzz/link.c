/* Fuzzes the data that a member reads from its links: a handshake, a collective or p2p messages. An
 * input is a fuzz_config, followed by the bytes that all links deliver. */
#include <string.h>
#include <utlist.h>

#include "fuzz/fuzz.h"
#include "group/core/agreement_message.h"
#include "group/p2p/p2p_peer.h"
#include "group/transport/net_transport.h"

constexpr uint32_t MEMBERS_MAX = 5;
constexpr size_t RECEIVE_COUNT = 3;

typedef struct fuzz_config {
    uint8_t kind; /* A shoal_call_kind. Kinds that are not collectives select p2p or a handshake. */
    uint8_t size;
    uint8_t rank;
    uint8_t root;
    uint8_t same_host_bits; /* Bit r is set if rank r is on the same host as rank r - 1. */
    uint8_t dtype;
    uint8_t op;
    uint8_t count;
    bool is_large : 1;
    bool in_place : 1;
    bool is_initiator : 1;
    uint8_t read_bytes; /* The maximum size of one read, or 0 for no limit. */
} fuzz_config;

/* ---- Fakes of link.c, the connector and the driver client ---- */

struct shoal_link {
    const uint8_t *data;
    size_t size_bytes;
    size_t read_bytes_max;
    size_t
        zero_bytes; /* Zeros that follow `data`, so that a short input can finish a large call. */

    /* XORed into each agreement message, so that all zeros yields a valid one. */
    const shoal_agreement_message *mask;
};

static shoal_link fake_link;

void shoal_driver_client_check_lease(shoal_driver_client *)
{
}

bool shoal_connector_take(shoal_connector *, const shoal_link_key *, shoal_peer_connection *out)
{
    *out = (shoal_peer_connection){.memory_fd = -1};
    return true;
}

shoal_code shoal_link_connect(shoal_connector *, const shoal_link_key *, const shoal_peer *,
                              const shoal_peer *, shoal_error *)
{
    return SHOAL_OK;
}

shoal_code shoal_link_new(shoal_peer_connection, bool, uint64_t, shoal_link **out, shoal_error *)
{
    *out = &fake_link;
    return SHOAL_OK;
}

void shoal_link_free(shoal_link *)
{
}

ssize_t shoal_link_write(shoal_link *, const struct iovec *slices, size_t count)
{
    require(count == 1);
    /* Read both ends of the buffer, so that the sanitizer checks its bounds. */
    const volatile char *bytes = slices->iov_base;
    (void)bytes[0], (void)bytes[slices->iov_len - 1];
    return (ssize_t)slices->iov_len;
}

ssize_t shoal_link_read(shoal_link *link, void *buffer, size_t size_bytes)
{
    size_t bytes = shoal_min(size_bytes, shoal_min(link->size_bytes, link->read_bytes_max));
    if (bytes > 0) {
        memcpy(buffer, link->data, bytes);
        link->data += bytes;
        link->size_bytes -= bytes;
    } else {
        bytes = shoal_min(size_bytes, link->zero_bytes);
        memset(buffer, 0, bytes);
        link->zero_bytes -= bytes;
    }
    for (size_t i = 0; link->mask != nullptr && size_bytes == sizeof *link->mask && i < bytes;
         i++) {
        ((uint8_t *)buffer)[i] ^= ((const uint8_t *)link->mask)[i];
    }
    return bytes > 0 ? (ssize_t)bytes : -1;
}

/* Reads and writes never block, so the next two functions must not be called. */
bool shoal_link_is_unreachable(const shoal_link *, uint64_t)
{
    abort();
}

bool shoal_link_prepare_poll(shoal_link *, short, struct pollfd *)
{
    abort();
}

/* ---- The member under test ---- */

static shoal_peer peers[MEMBERS_MAX] = {
    {.member = 0}, {.member = 1}, {.member = 2}, {.member = 3}, {.member = 4}};

static void run_handshake(const fuzz_config *config)
{
    static const shoal_secret secret = {{1}};
    shoal_handshake handshake;
    shoal_handshake_init(&handshake, &secret, config->is_initiator ? &(shoal_link_key){} : nullptr);
    for (ssize_t transferred = 1; transferred > 0;) {
        size_t bytes;
        uint8_t *pending = shoal_handshake_get_buffer(&handshake, &bytes);
        bool sends = shoal_handshake_is_sending(&handshake);
        /* A peer without the secret must get no reply. */
        require(!sends || handshake.phase == SHOAL_HANDSHAKE_HELLO);
        transferred = sends ? (ssize_t)bytes : shoal_link_read(&fake_link, pending, bytes);
        if (transferred > 0 && !shoal_handshake_advance(&handshake, (size_t)transferred)) {
            break;
        }
    }
}

static void receive_messages(const shoal_view *view, const shoal_group_call *call, size_t bytes)
{
    shoal_call_stats stats = {};
    shoal_progress_queue queue = {.waiter.stats = &stats};
    shoal_p2p_context context = {.queue = &queue, .self = &peers[view->rank]};
    shoal_p2p_peer source = {.context = &context, .peer = &peers[view->rank == 0]};
    shoal_group_call calls[RECEIVE_COUNT];
    shoal_request requests[RECEIVE_COUNT];
    shoal_error error;

    for (size_t i = 0; i < RECEIVE_COUNT; i++) {
        calls[i] = (shoal_group_call){SHOAL_RECEIVE, call->dtype, .out = malloc(bytes),
                                      .count = call->count, .tag = i};
        requests[i] = (shoal_request){.call = &calls[i],
                                      .call_context.root = source.peer->member,
                                      .view = view,
                                      .error = &error};
        DL_APPEND(queue.active, &requests[i]);
        if (!shoal_p2p_peer_match_unexpected(&source, &requests[i])) {
            while (queue.active != nullptr && !source.in_broken) {
                source.in_broken |= shoal_p2p_peer_read(&source, &error) != SHOAL_OK;
            }
        }
        require(requests[i].count <= call->count);
    }
    shoal_p2p_peer_clear(&source);
    require(context.unexpected_bytes == 0);
    for (size_t i = 0; i < RECEIVE_COUNT; i++) {
        free(calls[i].out);
    }
}

/* Ranks 0 and 1 are always on different hosts. */
static void assign_hosts(const fuzz_config *config)
{
    for (uint32_t rank = 0; rank < MEMBERS_MAX; rank++) {
        bool shares_host = rank >= 2 && (config->same_host_bits >> rank & 1);
        peers[rank].peer_address.host_id =
            shares_host ? peers[rank - 1].peer_address.host_id : rank;
    }
}

static void run_collective(const fuzz_config *config, const shoal_view *view,
                           shoal_group_call *call, size_t block_bytes)
{
    shoal_peer *peer_pointers[MEMBERS_MAX] = {peers, peers + 1, peers + 2, peers + 3, peers + 4};
    shoal_peer_table peer_table = {PTHREAD_MUTEX_INITIALIZER, peer_pointers, MEMBERS_MAX};
    shoal_control_state control = {.peer_table = &peer_table};
    shoal_waiter waiter = {};
    shoal_transport_context context = {.view = view, .control = &control, .waiter = &waiter};
    assign_hosts(config);
    void *transport = nullptr;
    require(shoal_net_transport_ops.open(&context, &transport, nullptr) == SHOAL_OK);

    size_t bytes = block_bytes * (shoal_kind_has_blocks(call->kind) ? view->size : 1);
    void *in = calloc(bytes, 1);
    void *out = calloc(bytes, 1);
    call->in = in;
    call->out = config->in_place ? in : out;
    shoal_call_context call_context = {.kind = call->kind, .root = call->root};
    shoal_input_backup backup = {};
    shoal_collective collective;
    shoal_error error = {};
    shoal_collective_init(&collective, call, &call_context, view, &backup, true, &error);

    shoal_agreement_message *mask = calloc(SHOAL_AGREEMENT_MESSAGE_BYTES_MAX, 1);
    shoal_agreement_init(mask, &collective, 0);
    fake_link.mask = mask;
    if (shoal_net_transport_ops.run(transport, &collective, &error) == SHOAL_OK &&
        !shoal_call_summary_is_valid(&collective.summary)) {
        require(shoal_call_summary_format_error(&collective.summary, collective.signature.flags,
                                                &error) != SHOAL_OK);
    }
    shoal_collective_clear(&collective);
    shoal_input_backup_free(&backup);
    shoal_net_transport_ops.close(transport);
    free(mask);
    free(in);
    free(out);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size_bytes)
{
    fuzz_config config;
    if (size_bytes < sizeof config) {
        return 0;
    }
    memcpy(&config, data, sizeof config);
    fake_link = (shoal_link){.data = data + sizeof config,
                             .size_bytes = size_bytes - sizeof config,
                             .read_bytes_max = config.read_bytes > 0 ? config.read_bytes : SIZE_MAX,
                             .zero_bytes = config.is_large ? SHOAL_MIB : SHOAL_KIB};

    uint32_t size = 2 + config.size % (MEMBERS_MAX - 1);
    shoal_view *view =
        shoal_view_new(0, (uint32_t[]){0, 1, 2, 3, 4}, size, config.rank % size, nullptr);
    shoal_group_call call = {config.kind % (SHOAL_RECEIVE + 1), config.dtype,
                             config.op % SHOAL_CUSTOM, config.root % size,
                             .count = config.is_large ? config.count * 157U : config.count};
    size_t block_bytes = shoal_max(1, call.count * shoal_dtype_size(call.dtype));
    if (call.kind <= SHOAL_ALLTOALL && call.kind != SHOAL_BROADCAST_BYTES) {
        run_collective(&config, view, &call, block_bytes);
    } else if (call.kind == SHOAL_RECEIVE && shoal_dtype_size(call.dtype) > 0) {
        receive_messages(view, &call, block_bytes);
    } else {
        run_handshake(&config);
    }
    shoal_view_free(view);
    return 0;
}
