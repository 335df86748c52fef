/* Peers that come and go, and fi_av_remove. */
#include "children.h"

#include <dirent.h>
#include <malloc.h>
#include <signal.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

enum { ADDRESS_LEN = 32, LEN = 100000 };

static void remove_address(fi_addr_t number) { OK(fi_av_remove(av, &number, 1, 0)); }

static fi_addr_t insert_bytes(const void *address)
{
    fi_addr_t number;
    SAME(fi_av_insert(av, address, 1, &number, 0, NULL), 1);
    return number;
}

/* Receives an empty message with this tag from anyone, and gives its sender. */
static fi_addr_t next_sender(struct port port, uint64_t tag)
{
    struct fi_cq_tagged_entry entry;
    fi_addr_t sender;
    OK(fi_trecv(port.ep, NULL, 0, NULL, ANY, tag, 0, NULL));
    SAME(fi_cq_sreadfrom(port.cq, &entry, 1, &sender, NULL, PATIENCE_MS), 1);
    return sender;
}

/* Like `start`, but b has an address vector of its own, so a's removals are a's alone. */
static void start_apart(void)
{
    open_one();
    struct fid_av *own = av;
    OK(fi_av_open(domain, &av_attr, &av, NULL));
    close_later(&av->fid);
    SAME(insert(a.ep), a.address);
    b = open_port(open_cq());
    OK(fi_enable(b.ep));
    av = own;
    SAME(insert(b.ep), b.address);
}

CASE(what_was_accepted_is_delivered_after_a_removal)
{
    static const size_t lens[] = {0, 8, 4096, LEN, 8, 1 << 20};

    for (int is_connected = 0; is_connected < 2; is_connected++) {
        start_apart();
        if (is_connected)
            flush(a, b);
        OK(fi_tinject(a.ep, NULL, 0, b.address, 1));
        for (size_t i = 0; i < COUNT(lens); i++)
            OK(fi_tsend(a.ep, filled(lens[i], i), lens[i], NULL, b.address, 1, NULL));
        remove_address(b.address);

        next_sender(b, 1);
        for (size_t i = 0; i < COUNT(lens); i++) {
            unsigned char *in = filled(1 << 20, -1);
            OK(fi_trecv(b.ep, in, 1 << 20, NULL, ANY, 1, 0, NULL));
            TRUE(done(b, NULL).len == lens[i] && holds(in, lens[i], i));
        }
        for (size_t i = 0; i < COUNT(lens); i++)
            done(a, NULL);
        nothing_left(a);
        close_all();
    }
}

CASE(a_removed_peer_can_send_again_and_be_inserted_again)
{
    hints->caps |= FI_SOURCE | FI_DIRECTED_RECV;
    start_apart();
    for (int round = 0; round < 20; round++) {
        flush(a, b);
        OK(fi_trecv(a.ep, NULL, 0, NULL, b.address, 1, 0, CONTEXT(1)));
        remove_address(b.address);
        failed(a, CONTEXT(1), FI_ECANCELED);

        OK(fi_tsend(b.ep, NULL, 0, NULL, a.address, 1, NULL));
        SAME(next_sender(a, 1), FI_ADDR_NOTAVAIL);
        done(b, NULL);
        b.address = insert(b.ep);
        OK(fi_tinject(b.ep, NULL, 0, a.address, 1));
        SAME(next_sender(a, 1), b.address);
    }
    nothing_left(a);
    nothing_left(b);
}

CASE(a_removal_reaches_every_endpoint_once_no_number_is_left)
{
    hints->caps |= FI_DIRECTED_RECV;
    start();
    struct port other = open_port(NULL);
    fi_addr_t again = insert(other.ep);
    OK(fi_trecv(a.ep, NULL, 0, NULL, again, 1, 0, CONTEXT(1)));
    OK(fi_trecv(b.ep, NULL, 0, NULL, again, 1, 0, CONTEXT(2)));
    remove_address(other.address);
    nothing_left(a);
    remove_address(again);
    failed(a, CONTEXT(1), FI_ECANCELED);
    failed(b, CONTEXT(2), FI_ECANCELED);
}

CASE(a_sender_that_is_removed_before_its_entry_is_read_is_still_named)
{
    char name[ADDRESS_LEN];

    hints->caps |= FI_SOURCE | FI_SOURCE_ERR;
    start_apart();
    OK(fi_getname(&b.ep->fid, name, &(size_t){sizeof name}));
    OK(fi_trecv(a.ep, NULL, 0, NULL, ANY, 1, 0, NULL));
    OK(fi_tsendmsg(b.ep, &(struct fi_msg_tagged){.addr = a.address, .tag = 1}, FI_DELIVERY_COMPLETE));
    done(b, NULL);
    remove_address(b.address);
    OK(memcmp(failed(a, NULL, FI_EADDRNOTAVAIL).err_data, name, sizeof name));
}

/* The endpoint forgets a sender that has left, and gives its index to another, unless it is inserted. */
CASE(the_number_of_a_sender_that_has_left_is_no_other_peers)
{
    setenv("FI_TAGWIRE_CONNECT_TIMEOUT", "5", 1);
    hints->caps |= FI_SOURCE;
    start();
    OK(fi_tinject(b.ep, NULL, 0, a.address, 1));
    SAME(next_sender(a, 1), b.address);
    close_now(&b.ep->fid);
    SAME(fi_cq_sread(a.cq, &(struct fi_cq_tagged_entry){0}, 1, NULL, 3000), -FI_EAGAIN);

    struct port next = open_port(open_cq());
    OK(fi_enable(next.ep));
    OK(fi_tinject(next.ep, NULL, 0, a.address, 1));
    SAME(next_sender(a, 1), next.address);
    OK(fi_trecv(next.ep, NULL, 0, NULL, ANY, 1, 0, NULL));
    /* Either the endpoint knows that b has closed, or it had forgotten b and calls it. That call
     * is refused if its queue pair's number has gone to the next, and otherwise not answered. */
    ssize_t outcome = fi_tinject(a.ep, NULL, 0, b.address, 1);
    int error = outcome == 0 ? next_failure(a, NULL).err : (int)-outcome;
    TRUE(error == FI_ECONNRESET || error == FI_ECONNREFUSED || error == FI_ETIMEDOUT);
    nothing_left(next);
}

static void exchange_when_told(int line)
{
    open_one();
    fi_addr_t peer = meet(line);
    await(line);
    exchange(peer);
    await(line);
}

/* The server is stopped during the first attempt to reach it, for longer than a handshake may take. */
CASE(reconnect_after_stall)
{
    struct child server = spawn(exchange_when_told);
    char name[ADDRESS_LEN];

    setenv("FI_TAGWIRE_CONNECT_TIMEOUT", "2", 1);
    open_one();
    fi_addr_t peer = meet(server.line);
    OK(fi_av_lookup(av, peer, name, &(size_t){sizeof name}));
    OK(kill(server.id, SIGSTOP));
    TRUE(WIFSTOPPED(status_of(server)));
    OK(fi_tsend(a.ep, "x", 1, NULL, peer, 1, CONTEXT(1)));
    failed(a, CONTEXT(1), FI_ETIMEDOUT);
    OK(kill(server.id, SIGCONT));
    nothing_left(a);
    SAME(fi_tinject(a.ep, NULL, 0, peer, 1), -FI_ETIMEDOUT);

    remove_address(peer);
    peer = insert_bytes(name);
    tell(server.line);
    exchange(peer);
    tell(server.line);
    OK(status_of(server));
}

static struct {
    int clients, server_line;
    bool closes;
    char server[ADDRESS_LEN];
} churn;

static void client(int line)
{
    char name[ADDRESS_LEN];

    (void)line;
    open_one();
    OK(fi_getname(&a.ep->fid, name, &(size_t){sizeof name}));
    OK(fi_tinject(a.ep, name, sizeof name, insert_bytes(churn.server), 1));
    next_sender(a, 2);
    /* It stays until the server has its own completion. */
    await(churn.server_line);
    if (!churn.closes)
        _exit(0);
}

static void launch_clients(int line)
{
    /* libfabric starts slowly, so that is done once for all. */
    OK(get_info());
    alarm(0);
    churn.server_line = line;
    SAME(read(line, churn.server, ADDRESS_LEN), ADDRESS_LEN);
    for (int i = 0; i < churn.clients; i++) {
        struct child child = spawn(client);
        OK(status_of(child));
        close(child.line);
        tell(line);
    }
}

static int descriptors(void)
{
    int count = 0;
    DIR *directory = opendir("/proc/self/fd");
    while (readdir(directory))
        count++;
    closedir(directory);
    return count;
}

/* One client at a time, and more of them than connections. CLIENTS asks for a longer run. */
static void serve_clients(bool closes)
{
    char name[ADDRESS_LEN];
    int at_first = 0;

    churn.clients = getenv("CLIENTS") ? atoi(getenv("CLIENTS")) : 24;
    churn.closes = closes;
    struct child launcher = spawn(launch_clients);
    setenv("FI_TAGWIRE_CONNECTIONS", "4", 1);
    hints->caps |= FI_SOURCE;
    open_one();
    OK(fi_getname(&a.ep->fid, name, &(size_t){sizeof name}));
    SAME(write(launcher.line, name, sizeof name), sizeof name);
    for (int i = 0; i < churn.clients; i++) {
        alarm(2 * PATIENCE_MS / 1000);
        OK(fi_trecv(a.ep, name, sizeof name, NULL, ANY, 1, 0, NULL));
        done(a, NULL);
        fi_addr_t number = insert_bytes(name);
        SAME(number, a.address + 1);
        OK(fi_tsend(a.ep, NULL, 0, NULL, number, 2, NULL));
        done(a, NULL);
        at_first = at_first ? at_first : descriptors();
        tell(launcher.line);
        await(launcher.line);
        remove_address(number);
        if (i % 250 == 249)
            printf("after %d clients: %zu KiB of heap, %d descriptors\n", i + 1, mallinfo2().uordblks >> 10, descriptors());
    }
    OK(status_of(launcher));
    /* The case runs out of time if any are kept for clients that have gone. */
    do
        nothing_left(a);
    while (descriptors() > at_first);
}

CASE(clients_that_close) { serve_clients(true); }
CASE(clients_that_exit) { serve_clients(false); }
