/* Counts what torch's CPU allocator holds, without the profiler that the product itself uses. */
#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <stddef.h>
#include <stdint.h>

extern void *__libc_memalign(size_t alignment, size_t size);
extern void __libc_free(void *block);

enum { SLOTS = 1 << 20, TORCHS_ALIGNMENT = 64 };
static struct { void *block; size_t size; } table[SLOTS];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static size_t level, peak;

/* A freed entry keeps its address, with a size of 0. */
static size_t slot_of(void *block) {
  size_t slot = ((uintptr_t)block / TORCHS_ALIGNMENT * 2654435761u) % SLOTS;
  while (table[slot].block && table[slot].block != block) slot = (slot + 1) % SLOTS;
  return slot;
}

int posix_memalign(void **block, size_t alignment, size_t size) {
  if (!(*block = __libc_memalign(alignment, size))) return ENOMEM;
  if (alignment == TORCHS_ALIGNMENT) {
    pthread_mutex_lock(&lock);
    size_t slot = slot_of(*block);
    table[slot].block = *block;
    level += table[slot].size = size;
    peak = level > peak ? level : peak;
    pthread_mutex_unlock(&lock);
  }
  return 0;
}

void free(void *block) {
  if (block && (uintptr_t)block % TORCHS_ALIGNMENT == 0) {
    pthread_mutex_lock(&lock);
    size_t slot = slot_of(block);
    level -= table[slot].size;
    table[slot].size = 0;
    pthread_mutex_unlock(&lock);
  }
  __libc_free(block);
}

size_t peak_since_last_asked(void) {
  size_t found = peak;
  peak = level;
  return found;
}
