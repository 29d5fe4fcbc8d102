/* A stand-in for libibverbs that does what real adapters do and Soft-RoCE does not.
 *
 * It works between processes. Queues and keys live in one shared file, and the process that posts a request also
 * carries it out, with process_vm_readv and process_vm_writev. It aborts when a queue overflows.
 *
 * VERBS_STAND_IN_MACHINE names a file of this machine's devices, as in the folder `machines`. VERBS_STAND_IN names a
 * folder that stands for the network. Each query that would be a firmware command, and each new queue and each end of a completion queue,
 * adds a line to its file `commands`. A test changes the network by making these files in it:
 *
 *   cut                 Every packet is lost.
 *   mtu-DEVICE          Packets from that device are lost if their payload is larger than the number in the file.
 *   relaxed             A plain WRITE becomes visible only just before the next work completion at its target, which is
 *                       all that PCI_WR_ORDERING=1 promises.
 *   slow_firmware       No queue pair is created until the file has been removed.
 *   max_cqe             The number in the file limits the size of a completion queue.
 *   events/gid_change   Writing it raises that event.
 *   events/restart      The driver has been restarted: a fatal event comes, and then the event file fails for ever. */
#ifndef STAND_IN_H
#define STAND_IN_H

#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define INTERNAL __attribute__((visibility("hidden")))
#define REQUIRE(holds) ((holds) ? (void)0 : violation(__func__, #holds))
#define NEW(pointer) ((pointer) = calloc(1, sizeof *(pointer)), REQUIRE((pointer) != NULL))
#define PATH(...) path_in_network((char[512]){0}, __VA_ARGS__)

INTERNAL _Noreturn void violation(const char *function, const char *rule);
INTERNAL const char *path_in_network(char *room, const char *format, ...);
/* The number in a file, or `otherwise` if there is no such file. */
INTERNAL long setting(const char *path, long otherwise);
INTERNAL void record(struct ibv_context *context, const char *command);
INTERNAL void join_network(struct ibv_context_ops *operations);

#endif
