/* Registered memory, reads and writes. */
#include "rig.h"

#include <sys/mman.h>

enum { LEN = 400000 };

static void write_and_read_back(int modes)
{
    static const size_t sizes[] = {0, 8, 5000, 20000, 300000};
    unsigned char *memory = filled(LEN, -1);

    ask_for_rma(modes);
    open_domain();
    SAME(info->domain_attr->mr_mode, FI_MR_PROV_KEY | FI_MR_ALLOCATED | (modes & FI_MR_VIRT_ADDR));
    uint64_t key = expose(memory, LEN, BOTH); /* before there is any endpoint */
    a = open_port(open_cq());
    b = open_port(open_cq());
    OK(fi_enable(a.ep) || fi_enable(b.ep));

    for (size_t i = 0; i < 3 * COUNT(sizes); i++) {
        size_t len = sizes[i / 3], offset = LEN - len - i;
        unsigned char *out = filled(len, i), *in = filled(len, -1);
        struct fi_rma_iov far = {(modes & FI_MR_VIRT_ADDR ? (uintptr_t)memory : 0) + offset, len, key};
        struct iovec from[] = {{out, len / 3}, {out + len / 3, len - len / 3}};
        struct iovec into[] = {{in, len / 2}, {in + len / 2, len - len / 2}};
        struct fi_msg_rma message = {from, NULL, 2, b.address, &far, 1, CONTEXT(1), 0};

        OK(i % 3 == 0   ? fi_write(a.ep, out, len, NULL, b.address, far.addr, key, CONTEXT(1))
           : i % 3 == 1 ? fi_writev(a.ep, from, NULL, 2, b.address, far.addr, key, CONTEXT(1))
                        : fi_writemsg(a.ep, &message, FI_DELIVERY_COMPLETE));
        SAME(done(a, CONTEXT(1)).flags, FI_RMA | FI_WRITE);
        TRUE(holds(memory + offset, len, i));
        message.msg_iov = into;
        OK(i % 3 == 0   ? fi_read(a.ep, in, len, NULL, b.address, far.addr, key, CONTEXT(1))
           : i % 3 == 1 ? fi_readv(a.ep, into, NULL, 2, b.address, far.addr, key, CONTEXT(1))
                        : fi_readmsg(a.ep, &message, 0));
        SAME(done(a, CONTEXT(1)).flags, FI_RMA | FI_READ);
        TRUE(holds(in, len, i));
    }
    nothing_left(b);
    close_all();
}

CASE(regions_are_reached_by_offset_or_by_address)
{
    write_and_read_back(0);
    write_and_read_back(FI_MR_VIRT_ADDR | FI_MR_LOCAL | FI_MR_ENDPOINT);
}

CASE(remote_data_follows_its_bytes_and_takes_no_receive)
{
    unsigned char *memory = filled(LEN, -1), *small = filled(8, 2);

    ask_for_rma(0);
    start();
    uint64_t key = expose(memory, LEN, FI_REMOTE_WRITE);
    OK(fi_recv(b.ep, NULL, 0, NULL, ANY, CONTEXT(9)));
    OK(fi_writedata(a.ep, filled(LEN, 1), LEN, NULL, 41, b.address, 0, key, CONTEXT(1)));
    struct fi_cq_tagged_entry entry = done(b, NULL);
    SAME(entry.flags, FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA);
    TRUE(entry.data == 41 && entry.len == LEN && holds(memory, LEN, 1));
    done(a, CONTEXT(1));

    OK(fi_inject_writedata(a.ep, small, 8, 42, b.address, 0, key));
    memset(small, 0, 8);
    TRUE(done(b, NULL).data == 42 && holds(memory, 8, 2));
    nothing_left(a);
    nothing_left(b);
}

CASE(reads_and_injected_writes_are_counted)
{
    uint64_t memory[100] = {0}, word;

    ask_for_rma(0);
    bind_flags |= FI_SELECTIVE_COMPLETION;
    open_domain();
    struct fid_cntr *counter = open_counter(FI_WAIT_UNSPEC);
    a = open_port(open_cq());
    OK(fi_ep_bind(a.ep, &counter->fid, FI_READ | FI_WRITE));
    OK(fi_enable(a.ep));
    uint64_t key = expose(memory, sizeof memory, BOTH);
    for (word = 0; word < COUNT(memory); word++)
        OK(fi_inject_write(a.ep, &word, 8, a.address, 8 * word, key));
    OK(fi_cntr_wait(counter, COUNT(memory), PATIENCE_MS));
    for (word = 0; word < COUNT(memory); word++)
        SAME(memory[word], word);
    OK(fi_read(a.ep, &word, 8, NULL, a.address, 8 * 7, key, NULL));
    OK(fi_cntr_wait(counter, COUNT(memory) + 1, PATIENCE_MS));
    SAME(word, 7);
    nothing_left(a);
}

/* OpenSHMEM does the first of these, and fabtests the second. */
CASE(a_counter_is_bound_late_and_waited_on_with_no_wait_object)
{
    uint64_t word = 0;

    ask_for_rma(0);
    open_domain();
    struct fid_cntr *counter = open_counter(FI_WAIT_NONE);
    a = open_port(open_cq());
    OK(fi_enable(a.ep));
    OK(fi_ep_bind(a.ep, &counter->fid, FI_WRITE));
    OK(fi_inject_write(a.ep, "written", 8, a.address, 0, expose(&word, sizeof word, BOTH)));
    OK(fi_cntr_wait(counter, 1, PATIENCE_MS));
    OK(memcmp(&word, "written", 8));
}

CASE(an_access_without_the_right_fails_alone)
{
    char *pages = mmap(NULL, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), word[8] = "full";
    struct fid_mr *closed;

    ask_for_rma(0);
    start();
    uint64_t key = expose(pages, 4096, FI_REMOTE_READ), local = expose(word, 8, FI_SEND | FI_RECV);
    OK(fi_mr_reg(domain, word, 8, BOTH, 0, 0, 0, &closed, NULL));
    uint64_t stale = fi_mr_key(closed);
    OK(fi_close(&closed->fid));

    OK(fi_write(a.ep, word, 8, NULL, b.address, 0, key, CONTEXT(1)));
    SAME(failed(a, CONTEXT(1), FI_EACCES).flags, FI_RMA | FI_WRITE);
    OK(fi_read(a.ep, word, 8, NULL, b.address, 4090, key, CONTEXT(2)));
    failed(a, CONTEXT(2), FI_EACCES);
    OK(fi_read(a.ep, word, 8, NULL, b.address, 0, local, CONTEXT(3)));
    failed(a, CONTEXT(3), FI_EACCES);
    OK(fi_inject_write(a.ep, word, 8, b.address, 0, stale));
    failed(a, NULL, FI_EACCES);
    OK(fi_read(a.ep, word, 8, NULL, b.address, 4088, key, CONTEXT(4)));
    done(a, CONTEXT(4));
    SAME(word[0], 0);
}

CASE(a_raw_key_reaches_a_target_that_has_no_queue)
{
    static char memory[8];
    struct fid_mr *region;
    uint8_t raw[8];
    uint64_t base, key;
    size_t len = 1;

    ask_for_rma(FI_MR_VIRT_ADDR);
    start();
    hints->caps = FI_RMA | FI_REMOTE_WRITE;
    OK(get_info());
    struct port target = open_port(NULL);
    OK(fi_enable(target.ep));
    OK(fi_mr_reg(domain, memory, sizeof memory, FI_REMOTE_WRITE, 0, 0, 0, &region, NULL));
    close_later(&region->fid);

    SAME(fi_mr_raw_attr(region, &base, raw, &len, 0), -FI_ETOOSMALL);
    SAME(len, info->domain_attr->mr_key_size);
    OK(fi_mr_raw_attr(region, &base, raw, &len, 0));
    SAME(fi_mr_map_raw(domain, base, raw, len - 1, &key, 0), -FI_EINVAL);
    OK(fi_mr_map_raw(domain, base, raw, len, &key, 0));
    OK(fi_write(a.ep, "written", 8, NULL, target.address, base, key, CONTEXT(1)));
    done(a, CONTEXT(1));
    OK(strcmp(memory, "written"));
    OK(fi_mr_unmap_key(domain, key));
}

CASE(a_key_works_only_through_its_own_domain_and_with_the_endpoints_rights)
{
    static const uint64_t rights[] = {0, FI_REMOTE_READ, FI_REMOTE_WRITE, BOTH};
    static char memory[8], word[8];

    ask_for_rma(0);
    start();
    struct port stranger = b;
    start();
    uint64_t key = expose(memory, sizeof memory, BOTH);
    OK(fi_write(a.ep, "foreign", 8, NULL, insert(stranger.ep), 0, key, NULL));
    failed(a, NULL, FI_EACCES);
    SAME(memory[0], 0);

    for (size_t i = 0; i < COUNT(rights); i++) {
        hints->caps = FI_RMA | FI_READ | rights[i];
        OK(get_info());
        struct port target = open_port(open_cq());
        OK(fi_enable(target.ep));
        for (int writes = 0; writes < 2; writes++) {
            OK(writes ? fi_write(a.ep, word, 8, NULL, target.address, 0, key, NULL)
                      : fi_read(a.ep, word, 8, NULL, target.address, 0, key, NULL));
            if (rights[i] & (writes ? FI_REMOTE_WRITE : FI_REMOTE_READ))
                done(a, NULL);
            else
                failed(a, NULL, FI_EACCES);
        }
    }
}

/* Open MPI 5 opens a domain for messages, and then asks for windows in the same one. */
CASE(hints_that_name_an_open_domain_get_its_way_of_addressing)
{
    open_domain();
    hints->fabric_attr->fabric = fabric;
    hints->domain_attr->domain = domain;
    ask_for_rma(FI_MR_VIRT_ADDR);
    OK(get_info());
    TRUE(info->fabric_attr->fabric == fabric && info->domain_attr->domain == domain);
    SAME(info->domain_attr->mr_mode, FI_MR_PROV_KEY | FI_MR_ALLOCATED);

    hints->domain_attr->domain = NULL;
    open_domain();
    hints->domain_attr->domain = domain;
    OK(get_info());
    ask_for_rma(0);
    SAME(get_info(), -FI_ENODATA);
}
