// Has the floor write and flush a disk once for each close after writes, each link and each rename, which are what Sheen
// waits for in these benchmarks. It is linked with --wrap for those calls. FLUSHED names an allocated file.
#define _GNU_SOURCE
#define FUSE_USE_VERSION 35
#include <fcntl.h>
#include <fuse_lowlevel.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

enum { BLOCK = 4096, LARGEST = 1 << 20, SLOTS = 64, FILES = 1 << 20 };
static _Alignas(BLOCK) char bytes[LARGEST];
static atomic_uint next_slot;
static _Atomic off_t unflushed[FILES];
static int disk;

__attribute__((constructor)) static void open_disk(void) {
  if ((disk = open(getenv("FLUSHED"), O_WRONLY | O_DIRECT)) < 0) abort();
}

static int commit(off_t size) {
  do {
    off_t length = size < LARGEST ? (size / BLOCK + 1) * BLOCK : LARGEST;
    if (pwrite(disk, bytes, length, (off_t)(next_slot++ % SLOTS) * LARGEST) != length) return -1;
    size -= length;
  } while (size > 0);
  return fdatasync(disk);
}

ssize_t __real_fuse_buf_copy(struct fuse_bufvec *, struct fuse_bufvec *, enum fuse_buf_copy_flags);
int __real_dup(int);
int __real_linkat(int, const char *, int, const char *, int);
int __real_renameat(int, const char *, int, const char *);

// libfuse's example calls this only for WRITE, and the next only for FLUSH.
ssize_t __wrap_fuse_buf_copy(struct fuse_bufvec *to, struct fuse_bufvec *from, enum fuse_buf_copy_flags flags) {
  unflushed[to->buf[0].fd % FILES] += fuse_buf_size(from);
  return __real_fuse_buf_copy(to, from, flags);
}

int __wrap_dup(int file) {
  off_t size = atomic_exchange(&unflushed[file % FILES], 0);
  return size && commit(size) ? -1 : __real_dup(file);
}

int __wrap_linkat(int from, const char *old, int to, const char *new, int flags) {
  return __real_linkat(from, old, to, new, flags) ? -1 : commit(0);
}

int __wrap_renameat(int from, const char *old, int to, const char *new) {
  return __real_renameat(from, old, to, new) ? -1 : commit(0);
}
