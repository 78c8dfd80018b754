// NCCL among the processes of one machine. A message is a file in SIM_MESSAGES, and a call returns
// once its messages have come. As in NCCL, they match by their order, and a GPU takes one rank.

// nccl.h needs nothing from these two headers, and they include one that torch does not install.
#define __CUDA_FP16_H__
#define __CUDA_BF16_H__
#include <nccl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

enum { MOST_RANKS = 64, MOST_TRANSFERS = 4096, PATIENCE_SECONDS = 300, PATH = 512 };

int sim_current_gpu(void);

struct ncclComm {
  char name[96];
  int rank, size, device, splits;
  long sent[MOST_RANKS], received[MOST_RANKS];
};

typedef struct {
  ncclComm_t comm;
  int peer;
  void *data;
  size_t bytes;
} Receive;

static __thread Receive pending[MOST_TRANSFERS];
static __thread int pending_count, group_depth;
static const char *last_error = "";

static ncclResult_t refuse(const char *reason) {
  last_error = reason;
  return ncclInvalidUsage;
}

const char *ncclGetLastError(ncclComm_t comm) { return last_error; }

// Messages

static void path_of(char *path, ncclComm_t comm, int from, int to, long number) {
  snprintf(path, PATH, "%s/%s.%d.%d.%ld", getenv("SIM_MESSAGES"), comm->name, from, to, number);
}

static void send_to(ncclComm_t comm, int peer, const void *data, size_t bytes) {
  char path[PATH], draft[PATH + 8];
  path_of(path, comm, comm->rank, peer, comm->sent[peer]++);
  snprintf(draft, sizeof draft, "%s.draft", path);
  FILE *file = fopen(draft, "w");
  if (!file || fwrite(data, 1, bytes, file) != bytes || fclose(file) || rename(draft, path)) abort();
}

static ncclResult_t receive_now(Receive wanted) {
  char path[PATH];
  struct stat found;
  ncclComm_t comm = wanted.comm;
  path_of(path, comm, wanted.peer, comm->rank, comm->received[wanted.peer]++);
  for (time_t start = time(NULL); stat(path, &found); usleep(1000))
    if (time(NULL) - start > PATIENCE_SECONDS) return refuse("a message never came");
  if ((size_t)found.st_size != wanted.bytes) return refuse("a send and its receive differ in size");
  FILE *file = fopen(path, "r");
  if (fread(wanted.data, 1, wanted.bytes, file) != wanted.bytes) abort();
  fclose(file);
  unlink(path);
  return ncclSuccess;
}

static ncclResult_t receive_pending(void) {
  ncclResult_t result = ncclSuccess;
  for (int i = 0; i < pending_count && !result; i++) result = receive_now(pending[i]);
  pending_count = 0;
  return result;
}

static void expect(ncclComm_t comm, int peer, void *data, size_t bytes) {
  if (pending_count == MOST_TRANSFERS) abort();
  pending[pending_count++] = (Receive){comm, peer, data, bytes};
}

static ncclResult_t finish(void) { return group_depth ? ncclSuccess : receive_pending(); }

// Each rank gets `bytes` from each. With a step of 0 all get the same ones.
static void exchange(ncclComm_t comm, const void *from, size_t step, void *to, size_t bytes) {
  for (int peer = 0; peer < comm->size; peer++) {
    send_to(comm, peer, (const char *)from + peer * step, bytes);
    expect(comm, peer, (char *)to + peer * bytes, bytes);
  }
}

static size_t width(ncclDataType_t type) {
  switch (type) {
    case ncclFloat16: case ncclBfloat16: return 2;
    case ncclInt32: case ncclUint32: case ncclFloat32: return 4;
    case ncclInt64: case ncclUint64: case ncclFloat64: return 8;
    default: return 1;
  }
}

ncclResult_t ncclGroupStart(void) {
  group_depth++;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd(void) {
  group_depth--;
  return finish();
}

ncclResult_t ncclSend(const void *from, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  send_to(comm, peer, from, count * width(type));
  return ncclSuccess;
}

ncclResult_t ncclRecv(void *to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  expect(comm, peer, to, count * width(type));
  return finish();
}

ncclResult_t ncclAllGather(const void *from, void *to, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  exchange(comm, from, 0, to, count * width(type));
  return finish();
}

ncclResult_t ncclAlltoAll(const void *from, void *to, size_t count, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t stream) {
  exchange(comm, from, count * width(type), to, count * width(type));
  return finish();
}

ncclResult_t ncclBroadcast(const void *from, void *to, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  for (int peer = 0; comm->rank == root && peer < comm->size; peer++)
    send_to(comm, peer, from, count * width(type));
  return ncclRecv(to, count, type, root, comm, stream);
}

ncclResult_t ncclBcast(void *data, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return ncclBroadcast(data, data, count, type, root, comm, stream);
}

// Reductions, in a type that holds any int64 or float64 exactly

#define PLAIN_TYPES(X) \
  X(ncclInt8, int8_t) X(ncclUint8, uint8_t) X(ncclInt32, int32_t) X(ncclUint32, uint32_t) \
  X(ncclInt64, int64_t) X(ncclUint64, uint64_t) X(ncclFloat16, _Float16) X(ncclFloat32, float) \
  X(ncclFloat64, double)

typedef union {
  float value;
  uint32_t bits;
} Float;

static long double load(const void *data, ncclDataType_t type, size_t i) {
  switch (type) {
#define LOAD(name, Type) case name: return ((const Type *)data)[i];
    PLAIN_TYPES(LOAD)
    case ncclBfloat16: return (Float){.bits = (uint32_t)((const uint16_t *)data)[i] << 16}.value;
    default: abort();
  }
}

static void store(void *data, ncclDataType_t type, size_t i, long double value) {
  uint32_t bits = (Float){.value = value}.bits;
  switch (type) {
#define STORE(name, Type) case name: ((Type *)data)[i] = value; break;
    PLAIN_TYPES(STORE)
    case ncclBfloat16: ((uint16_t *)data)[i] = (bits + 0x7fff + (bits >> 16 & 1)) >> 16; break;
    default: abort();
  }
}

static long double combine(long double a, long double b, ncclRedOp_t op) {
  switch (op) {
    case ncclProd: return a * b;
    case ncclMax: return a > b ? a : b;
    case ncclMin: return a < b ? a : b;
    default: return a + b;
  }
}

static ncclResult_t reduce(const void *from, size_t step, void *to, size_t count,
                           ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm) {
  void *parts = malloc(comm->size * count * width(type) + 1);
  exchange(comm, from, step, parts, count * width(type));
  ncclResult_t result = receive_pending();
  for (size_t i = 0; i < count && !result; i++) {
    long double total = load(parts, type, i);
    for (int peer = 1; peer < comm->size; peer++)
      total = combine(total, load(parts, type, peer * count + i), op);
    store(to, type, i, op == ncclAvg ? total / comm->size : total);
  }
  free(parts);
  return result;
}

ncclResult_t ncclAllReduce(const void *from, void *to, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return reduce(from, 0, to, count, type, op, comm);
}

ncclResult_t ncclReduceScatter(const void *from, void *to, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return reduce(from, count * width(type), to, count, type, op, comm);
}

// Communicators

// SIM_NCCL_LOG shows the tests how each one began and ended.
static ncclResult_t logged(ncclComm_t comm, const char *what) {
  if (getenv("SIM_NCCL_LOG")) fprintf(stderr, "nccl %s rank %d %s\n", comm->name, comm->rank, what);
  return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
  static int made;
  *id = (ncclUniqueId){0};
  snprintf(id->internal, sizeof id->internal, "%d-%d", getpid(), __sync_add_and_fetch(&made, 1));
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t *made, int size, ncclUniqueId id, int rank) {
  ncclComm_t comm = *made = calloc(1, sizeof *comm);
  memcpy(comm->name, id.internal, sizeof comm->name - 1);
  comm->rank = rank;
  comm->size = size;
  cudaGetDevice(&comm->device);

  char own[64] = {0}, gpus[MOST_RANKS][sizeof own];
  const char *host = getenv("NCCL_HOSTID");
  snprintf(own, sizeof own, "%d %s", sim_current_gpu(), host ? host : "");
  exchange(comm, own, 0, gpus, sizeof own);
  ncclResult_t result = receive_pending();
  for (int peer = 0; peer < size && !result; peer++)
    if (peer != rank && !strcmp(gpus[peer], own)) result = refuse("Duplicate GPU detected");
  return result ? result : logged(comm, "started");
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *made, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t *config) {
  return ncclCommInitRank(made, size, id, rank);
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t *made,
                           ncclConfig_t *config) {
  struct { int color, key; } own = {color, key}, all[MOST_RANKS];
  ncclUniqueId id = {0};
  snprintf(id.internal, sizeof id.internal, "%s-%d-%d", comm->name, comm->splits++, color);
  exchange(comm, &own, 0, all, sizeof own);
  ncclResult_t result = receive_pending();
  *made = NULL;
  if (result || color == NCCL_SPLIT_NOCOLOR) return result;
  int rank = 0, size = 0;
  for (int peer = 0; peer < comm->size; peer++) {
    if (all[peer].color != color) continue;
    size++;
    rank += all[peer].key < key || (all[peer].key == key && peer < comm->rank);
  }
  return ncclCommInitRank(made, size, id, rank);
}

#define ANSWER(call, answers) \
  ncclResult_t call { return (answers), ncclSuccess; }

ANSWER(ncclCommCount(const ncclComm_t comm, int *size), *size = comm->size)
ANSWER(ncclCommUserRank(const ncclComm_t comm, int *rank), *rank = comm->rank)
ANSWER(ncclCommCuDevice(const ncclComm_t comm, int *device), *device = comm->device)
ANSWER(ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *error), *error = ncclSuccess)
ANSWER(ncclCommRegister(const ncclComm_t comm, void *data, size_t size, void **handle),
       *handle = data)

ncclResult_t ncclCommDeregister(const ncclComm_t comm, void *handle) { return ncclSuccess; }
ncclResult_t ncclCommFinalize(ncclComm_t comm) { return ncclSuccess; }
ncclResult_t ncclCommDestroy(ncclComm_t comm) { return logged(comm, "destroyed"); }
ncclResult_t ncclCommAbort(ncclComm_t comm) { return logged(comm, "aborted"); }
