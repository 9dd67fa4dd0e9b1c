// Preloaded into a program, this counts its allocations and the bytes that it copies with memcpy and memmove.
// The two counts are 64-bit words in a file named for the process's id, in the folder that TALLY names.
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
void *__libc_memalign(size_t, size_t), *__memmove_chk(void *, const void *, size_t, size_t);

enum { ALLOCATIONS, COPIED_BYTES, COUNTS };
static uint64_t early[COUNTS], *counts = early;

static void add(int which, uint64_t amount) { __atomic_fetch_add(&counts[which], amount, __ATOMIC_RELAXED); }

__attribute__((constructor)) static void begin(void) {
  char path[4096];
  snprintf(path, sizeof path, "%s/%d", getenv("TALLY"), getpid());
  int file = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  if (ftruncate(file, sizeof early)) abort();
  counts = mmap(NULL, sizeof early, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (counts == MAP_FAILED) abort();
}

void *malloc(size_t size) { return add(ALLOCATIONS, 1), __libc_malloc(size); }
void *calloc(size_t count, size_t size) { return add(ALLOCATIONS, 1), __libc_calloc(count, size); }
void *realloc(void *old, size_t size) { return add(ALLOCATIONS, 1), __libc_realloc(old, size); }

int posix_memalign(void **memory, size_t alignment, size_t size) {
  add(ALLOCATIONS, 1);
  return (*memory = __libc_memalign(alignment, size)) == NULL;
}

void *memmove(void *to, const void *from, size_t size) {
  return add(COPIED_BYTES, size), __memmove_chk(to, from, size, size);
}
void *memcpy(void *to, const void *from, size_t size) { return memmove(to, from, size); }
