#include "children.h"

#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

struct child spawn(void (*run)(int line))
{
    int ends[2];
    OK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
    pid_t id = fork_case();
    close(ends[id != 0]);
    if (id == 0) {
        run(ends[1]);
        close_all();
        exit(0);
    }
    return (struct child){id, ends[0]};
}

int status_of(struct child child)
{
    int status;
    SAME(waitpid(child.id, &status, WUNTRACED), child.id);
    return status;
}

void tell(int line) { SAME(write(line, "", 1), 1); }
void await(int line) { SAME(read(line, &(char){0}, 1), 1); }

void open_one(void)
{
    open_domain();
    a = open_port(open_cq());
    OK(fi_enable(a.ep));
}

fi_addr_t meet(int line)
{
    char name[64];
    size_t len = sizeof name;
    fi_addr_t peer;
    OK(fi_getname(&a.ep->fid, name, &len));
    SAME(write(line, name, len), len);
    SAME(recv(line, name, len, MSG_WAITALL), len);
    SAME(fi_av_insert(av, name, 1, &peer, 0, NULL), 1);
    return peer;
}

void exchange(fi_addr_t peer)
{
    enum { LEN = 100000 };
    unsigned char *in = filled(LEN, -1);
    OK(fi_trecv(a.ep, in, LEN, NULL, ANY, 1, 0, NULL));
    OK(fi_tsend(a.ep, filled(LEN, 1), LEN, NULL, peer, 1, NULL));
    done(a, NULL);
    done(a, NULL);
    TRUE(holds(in, LEN, 1));
}
