/* Cases with more than one process, each of which has one endpoint, `a`. */
#pragma once
#include "rig.h"

struct child {
    pid_t id;
    /* A socket to it. Its `run` is given the other end. */
    int line;
};

struct child spawn(void (*run)(int line));
/* Waits until it ends or stops. */
int status_of(struct child child);
void tell(int line);
void await(int line);

void open_one(void);
/* Swaps addresses with the process at the other end. */
fi_addr_t meet(int line);
/* Both sides call it. The message is long enough that the NIC reaches the buffers itself. */
void exchange(fi_addr_t peer);
