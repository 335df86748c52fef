/* A UCP worker on each of the guest's NICs, for the benchmark. The first sends to the second. */
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <ucp/api/ucp.h>

#define MUST(holds) ((holds) ? (void)0 : (fprintf(stderr, "failed: %s\n", #holds), exit(1)))

static ucp_worker_h workers[2];
static ucp_ep_h to_receiver;
static int unfinished;

static void on_sent(void *request, ucs_status_t status, void *unused)
{
    (void)unused;
    MUST(status == UCS_OK);
    ucp_request_free(request);
    unfinished--;
}

static void on_received(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *unused)
{
    (void)info;
    on_sent(request, status, unused);
}

static void note(ucs_status_ptr_t request)
{
    MUST(!UCS_PTR_IS_ERR(request));
    unfinished += request != NULL;
}

void tags_send(void *bytes, size_t len, uint64_t tag)
{
    static const ucp_request_param_t how = {.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK, .cb.send = on_sent};
    note(ucp_tag_send_nbx(to_receiver, bytes, len, tag, &how));
}

void tags_receive(void *bytes, size_t len, uint64_t tag)
{
    static ucp_tag_recv_info_t info;
    static const ucp_request_param_t how = {.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_RECV_INFO,
                                            .cb.recv = on_received,
                                            .recv_info.tag_info = &info};
    note(ucp_tag_recv_nbx(workers[1], bytes, len, tag, UINT64_MAX, &how));
}

unsigned tags_progress(size_t side) { return ucp_worker_progress(workers[side]); }
int tags_unfinished(void) { return unfinished; }

static ucp_worker_h open_worker(const char *device)
{
    ucp_params_t wanted = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    ucp_worker_params_t alone = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                 .thread_mode = UCS_THREAD_MODE_SINGLE};
    ucp_context_h context;
    ucp_worker_h worker;

    setenv("UCX_NET_DEVICES", device, 1);
    MUST(ucp_init(&wanted, NULL, &context) == UCS_OK);
    MUST(ucp_worker_create(context, &alone, &worker) == UCS_OK);
    return worker;
}

void tags_open(bool offload)
{
    ucp_ep_params_t peer = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS};
    ucp_address_t *address;
    size_t len;

    setenv("UCX_RC_MLX5_TM_ENABLE", offload ? "y" : "n", 1);
    workers[0] = open_worker("mlx5_0:1");
    workers[1] = open_worker("mlx5_1:1");
    MUST(ucp_worker_get_address(workers[1], &address, &len) == UCS_OK);
    peer.address = address;
    MUST(ucp_ep_create(workers[0], &peer, &to_receiver) == UCS_OK);
    tags_receive(NULL, 0, 0);
    tags_send(NULL, 0, 0);
    while (unfinished > 0)
        tags_progress(0), tags_progress(1);
}
