/* Endpoints that are reached by node and service, and senders that nobody inserted. All on loopback. */
#include "rig.h"

#include <arpa/inet.h>
#include <poll.h>
#include <stdio.h>
#include <unistd.h>

#define HOST "127.0.3.1"
enum { ADDRESS_LEN = 32 };

/* The result of a call, once that is not -FI_EAGAIN. */
#define SETTLED(call)                                                                              \
    ({                                                                                             \
        ssize_t result;                                                                            \
        while ((result = (call)) == -FI_EAGAIN)                                                    \
            usleep(1000);                                                                          \
        result;                                                                                    \
    })

struct service {
    int socket;
    char port[8];
};

/* A port that nothing listens on yet. An endpoint can take it, and nobody else is given it. */
static struct service reserve(void)
{
    struct service service = {.socket = socket(AF_INET, SOCK_STREAM, 0)};
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {inet_addr(HOST)}};
    OK(bind(service.socket, (void *)&address, sizeof address));
    OK(setsockopt(service.socket, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)));
    OK(getsockname(service.socket, (void *)&address, &(socklen_t){sizeof address}));
    sprintf(service.port, "%d", ntohs(address.sin_port));
    return service;
}

static struct fi_info *info_for(const char *node, const char *service, uint64_t flags)
{
    struct fi_info *found;
    OK(fi_getinfo(fi_version(), node, service, flags, hints, &found));
    return found;
}

/* An endpoint that is enabled, and is not in the address vector. */
static struct port open_with(struct fi_info *own)
{
    struct port port = {.cq = open_cq(), .address = FI_ADDR_NOTAVAIL};
    OK(fi_endpoint(domain, own, &port.ep, NULL));
    close_later(&port.ep->fid);
    OK(fi_ep_bind(port.ep, &av->fid, 0) || fi_ep_bind(port.ep, &port.cq->fid, bind_flags));
    OK(fi_enable(port.ep));
    return port;
}

static struct port serve(const char *service) { return open_with(info_for(HOST, service, FI_SOURCE)); }

static fi_addr_t insert_service(const char *node, const char *service)
{
    fi_addr_t number;
    SAME(fi_av_insertsvc(av, node, service, &number, 0, NULL), 1);
    return number;
}

static const char *text_of(const void *address)
{
    static char text[128];
    return fi_av_straddr(av, address, text, &(size_t){sizeof text});
}

static bool is_named(fi_addr_t number, const char *text)
{
    char address[ADDRESS_LEN];
    OK(fi_av_lookup(av, number, address, &(size_t){sizeof address}));
    return strcmp(text_of(address), text) == 0;
}

/* Sends a message to `number`, which `to` must get. Gives the sender that `to` reports. */
static fi_addr_t reach(struct port from, fi_addr_t number, struct port to)
{
    struct fi_cq_tagged_entry entry;
    fi_addr_t sender;
    OK(fi_trecv(to.ep, NULL, 0, NULL, ANY, 1, 0, NULL));
    OK(SETTLED(fi_tinject(from.ep, NULL, 0, number, 1)));
    SAME(fi_cq_sreadfrom(to.cq, &entry, 1, &sender, NULL, PATIENCE_MS), 1);
    return sender;
}

CASE(getinfo_gives_names_before_any_endpoint_exists)
{
    struct service service = reserve();
    struct fi_info *source = info_for(HOST, service.port, FI_SOURCE | FI_NUMERICHOST);
    struct fi_info *destination = info_for(HOST, service.port, 0);
    fi_addr_t number;

    TRUE(source->src_addrlen == ADDRESS_LEN && !source->dest_addr);
    TRUE(destination->dest_addrlen == ADDRESS_LEN && destination->src_addrlen == ADDRESS_LEN);
    open_domain();
    SAME(fi_av_insert(av, destination->dest_addr, 1, &number, 0, NULL), 1);

    hints->src_addr = source->src_addr, hints->dest_addr = destination->dest_addr;
    hints->src_addrlen = hints->dest_addrlen = ADDRESS_LEN;
    struct fi_info *again = info_for(NULL, NULL, 0);
    OK(memcmp(again->dest_addr, destination->dest_addr, ADDRESS_LEN));
    reach(open_with(destination), number, open_with(again));
    SAME(fi_endpoint(domain, again, &a.ep, NULL), -FI_EADDRINUSE);
}

CASE(nodes_and_services_as_callers_give_them)
{
    static const char *const good[][3] = {
        {NULL, "4444", "tagwire://127.0.0.1:4444"},   {"::1", "1", "tagwire://[::1]:1"},
        {"LocalHost", "80", "tagwire://localhost:80"}, {"tagwire://[::1]:2", NULL, "tagwire://[::1]:2"},
        {"localhost:3", NULL, "tagwire://localhost:3"},
    };
    static const char *const bad[][2] = {{HOST, "65536"}, {HOST, "echo"}, {"a b", "1"}, {HOST, NULL}, {"x://y", NULL}};
    struct fi_info *found;
    fi_addr_t number;
    int error;

    start();
    for (size_t i = 0; i < COUNT(good); i++) {
        OK(strcmp(text_of(info_for(good[i][0], good[i][1], FI_SOURCE)->src_addr), good[i][2]));
        OK(strcmp(text_of(info_for(good[i][0], good[i][1], 0)->dest_addr), good[i][2]));
        TRUE(is_named(insert_service(good[i][0], good[i][1]), good[i][2]));
    }
    for (size_t i = 0; i < COUNT(bad); i++) {
        SAME(fi_getinfo(fi_version(), bad[i][0], bad[i][1], 0, hints, &found), -FI_ENODATA);
        SAME(fi_av_insertsvc(av, bad[i][0], bad[i][1], &number, FI_SYNC_ERR, &error), 0);
        TRUE(number == FI_ADDR_NOTAVAIL && error == FI_EINVAL);
    }
    SAME(fi_getinfo(fi_version(), "localhost", "1", FI_NUMERICHOST, hints, &found), -FI_ENODATA);
    /* A host alone asks for no port. What it gets serves as a hint, for any number of endpoints. */
    char own[ADDRESS_LEN] = {0};
    found = info_for(HOST, NULL, FI_SOURCE);
    TRUE(found->src_addrlen == ADDRESS_LEN && !memcmp(found->src_addr, own, ADDRESS_LEN));
    hints->src_addr = found->src_addr, hints->src_addrlen = ADDRESS_LEN;
    found = info_for(HOST, "1", 0);
    open_with(found), open_with(found);

    OK(fi_getname(&b.ep->fid, own, &(size_t){sizeof own}));
    reach(a, insert_service(text_of(own), NULL), b);
    hints->src_addr = own, hints->src_addrlen = sizeof own;
    SAME(get_info(), -FI_ENODATA);
}

CASE(a_range_of_names_is_inserted_at_once)
{
    fi_addr_t numbers[4];

    open_domain();
    SAME(fi_av_insertsym(av, "127.0.0.255", 2, "5000", 2, numbers, 0, NULL), 4);
    TRUE(is_named(numbers[1], "tagwire://127.0.0.255:5001") && is_named(numbers[2], "tagwire://127.0.1.0:5000"));
    SAME(fi_av_insertsym(av, "node009", 2, "65535", 2, numbers, 0, NULL), 2);
    TRUE(numbers[1] == FI_ADDR_NOTAVAIL && is_named(numbers[2], "tagwire://node010:65535"));
    SAME(fi_av_insertsym(av, "node", 2, "1", 1, numbers, 0, NULL), 1);
    SAME(fi_av_insertsym(av, "node1", SIZE_MAX, "1", 2, NULL, 0, NULL), -FI_ENOSPC);
}

CASE(a_port_that_was_picked_can_be_read_back)
{
    char name[ADDRESS_LEN], port[8], text[64];

    start();
    struct port server = open_with(info_for(NULL, "0", FI_SOURCE));
    OK(fi_getname(&server.ep->fid, name, &(size_t){sizeof name}));
    SAME(sscanf(text_of(name), "tagwire://127.0.0.1:%7s", port), 1);
    fi_addr_t number = insert_service("localhost", port);
    reach(a, number, server);
    sprintf(text, "tagwire://localhost:%s", port);
    TRUE(is_named(number, text));
}

CASE(a_client_waits_for_its_server_and_reaches_a_restarted_one)
{
    struct service service = reserve();

    start();
    for (int life = 0; life < 3; life++) {
        fi_addr_t number = insert_service(HOST, service.port);
        for (int i = 0; i < 20; i++, usleep(1000)) {
            SAME(fi_tsend(a.ep, NULL, 0, NULL, number, 1, NULL), -FI_EAGAIN);
            flush(a, b);
        }
        struct port server = serve(service.port);
        reach(a, number, server);
        flush(server, a);
        close_now(&server.ep->fid);
        OK(fi_av_remove(av, &number, 1, 0));
    }
    nothing_left(a);
}

CASE(a_name_that_leads_to_no_endpoint_is_an_error)
{
    struct service absent = reserve(), foreign = reserve();

    start();
    OK(listen(foreign.socket, 1));
    fi_addr_t number = insert_service(HOST, foreign.port);
    SAME(fi_tinject(a.ep, NULL, 0, number, 1), -FI_EAGAIN);
    SAME(write(accept(foreign.socket, NULL, NULL), "220 ready\r\n", 11), 11);
    SAME(SETTLED(fi_tinject(a.ep, NULL, 0, number, 1)), -FI_ECONNREFUSED);
    close_all();

    setenv("FI_TAGWIRE_CONNECT_TIMEOUT", "0.2", 1);
    hints->caps |= FI_DIRECTED_RECV;
    start();
    number = insert_service(HOST, absent.port);
    SAME(SETTLED(fi_tsend(a.ep, NULL, 0, NULL, number, 1, NULL)), -FI_ETIMEDOUT);
    SAME(fi_trecv(a.ep, NULL, 0, NULL, number, 1, 0, NULL), -FI_ETIMEDOUT);
    nothing_left(a);
}

CASE(a_sender_that_was_inserted_by_name_has_its_number)
{
    struct service used = reserve(), unused = reserve(), absent = reserve();

    hints->caps |= FI_SOURCE;
    start();
    insert_service(HOST, absent.port);
    fi_addr_t first = insert_service(HOST, used.port), second = insert_service(HOST, unused.port);
    SAME(reach(open_with(info), a.address, a), FI_ADDR_NOTAVAIL);

    struct port server = serve(used.port);
    SAME(reach(a, first, server), a.address);
    SAME(reach(server, a.address, a), first);
    /* Nothing has been sent to this name. */
    SAME(reach(serve(unused.port), a.address, a), second);
}

CASE(a_silent_name_is_asked_once_about_a_stranger)
{
    struct service silent = reserve();

    hints->caps |= FI_SOURCE;
    start();
    OK(listen(silent.socket, 100));
    insert_service(HOST, silent.port);
    struct port stranger = open_with(info);
    for (int i = 0; i < 300; i++)
        SAME(reach(stranger, a.address, a), FI_ADDR_NOTAVAIL);
    TRUE(accept(silent.socket, NULL, NULL) >= 0);
    SAME(poll(&(struct pollfd){silent.socket, POLLIN, 0}, 1, 20), 0);
}

CASE(source_errors_are_only_for_those_who_ask)
{
    hints->caps = 0;
    OK(get_info());
    TRUE(info->caps & FI_SOURCE && !((info->caps | info->rx_attr->caps) & FI_SOURCE_ERR));
    hints->caps = FI_MSG | FI_SOURCE_ERR;
    SAME(get_info(), -FI_ENODATA);
    ask_for_rma(FI_MR_VIRT_ADDR);
    hints->caps |= FI_TAGGED | FI_SOURCE;
    OK(get_info());
    TRUE(info->caps & info->rx_attr->caps & FI_SOURCE_ERR);
}

CASE(an_unknown_sender_is_an_error_that_holds_its_address)
{
    hints->caps |= FI_SOURCE | FI_SOURCE_ERR;
    start();
    for (int round = 0; round < 4; round++) {
        bool has_room = round % 2, sleeps = round / 2;
        struct port client = open_with(info);
        char name[ADDRESS_LEN], room[64], in[2][8];
        struct fi_cq_err_entry error[2] = {{.err_data = room, .err_data_size = has_room ? sizeof room : 0}};
        struct fi_cq_tagged_entry entry;
        fi_addr_t sender;

        OK(fi_getname(&client.ep->fid, name, &(size_t){sizeof name}));
        for (int i = 0; i < 2; i++) {
            OK(fi_trecv(a.ep, in[i], sizeof *in, NULL, ANY, 0, 0xff, in[i]));
            OK(fi_tinjectdata(client.ep, "hello", 6, 42, a.address, 7));
        }
        SAME(sleeps ? fi_cq_sreadfrom(a.cq, &entry, 1, &sender, NULL, PATIENCE_MS) : SETTLED(fi_cq_read(a.cq, &entry, 1)),
             -FI_EAVAIL);
        SAME(fi_cq_readerr(a.cq, error, 0), 1);
        TRUE(error->err == FI_EADDRNOTAVAIL && error->op_context == in[0] && strcmp(in[0], "hello") == 0);
        TRUE(error->len == 6 && error->tag == 7 && error->data == 42 && error->olen == 0);
        SAME(error->flags, FI_RECV | FI_TAGGED | FI_REMOTE_CQ_DATA);
        TRUE(error->err_data_size == ADDRESS_LEN && (error->err_data == room) == has_room);
        OK(memcmp(error->err_data, name, ADDRESS_LEN));
        OK(strcmp(fi_cq_strerror(a.cq, error->prov_errno, error->err_data, NULL, 0), fi_strerror(FI_EADDRNOTAVAIL)));

        SAME(fi_av_insert(av, error->err_data, 1, &client.address, 0, NULL), 1);
        SAME(fi_cq_sreadfrom(a.cq, &entry, 1, &sender, NULL, PATIENCE_MS), 1);
        TRUE(entry.op_context == in[1] && sender == client.address);
        SAME(reach(a, client.address, client), a.address);
    }
}

/* Mercury's server. It may use the buffer again once that is released, so the release comes last. */
CASE(unknown_senders_fill_a_buffer_for_many_messages)
{
    char buffer[128];
    struct fi_msg many = {.msg_iov = &(struct iovec){buffer, sizeof buffer}, .iov_count = 1, .addr = ANY, .context = buffer};

    hints->caps |= FI_SOURCE | FI_SOURCE_ERR | FI_MULTI_RECV;
    start();
    struct port client = open_with(info);
    OK(fi_recvmsg(a.ep, &many, FI_MULTI_RECV | FI_COMPLETION));
    for (int i = 0; i < 2; i++)
        OK(fi_inject(client.ep, filled(40, i), 40, a.address));
    for (int i = 0; i < 2; i++) {
        struct fi_cq_err_entry entry = failed(a, buffer, FI_EADDRNOTAVAIL);
        TRUE(entry.len == 40 && holds(entry.buf, 40, i));
    }
    SAME(done(a, buffer).flags, FI_MULTI_RECV);
}

CASE(a_waiting_entry_is_not_credited_to_the_next_holder_of_its_number)
{
    struct fi_cq_tagged_entry entry;
    fi_addr_t sender;

    hints->caps |= FI_SOURCE;
    start();
    OK(fi_trecv(a.ep, NULL, 0, NULL, ANY, 1, 0, NULL));
    OK(fi_tinject(b.ep, NULL, 0, a.address, 1));
    /* A read with no room leaves the entry in the queue. */
    OK(SETTLED(fi_cq_read(a.cq, NULL, 0)));
    OK(fi_av_remove(av, &b.address, 1, 0));
    SAME(open_port(NULL).address, b.address);
    SAME(fi_cq_readfrom(a.cq, &entry, 1, &sender), 1);
    SAME(sender, FI_ADDR_NOTAVAIL);
}
