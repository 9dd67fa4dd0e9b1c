// A FUSE server that keeps nothing but which of its files exist, and flushes a disk once for each create and each
// delete. It shows how fast the kernel lets those be. Usage: idle FILE MOUNT
// Every name that does not start with "f." is a directory, and a file is named f.RANK.NUMBER.
#define _GNU_SOURCE
#define FUSE_USE_VERSION 35
#include <errno.h>
#include <fcntl.h>
#include <fuse_lowlevel.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { RANKS = 16, NUMBERS = 1 << 16, FIRST_FILE = 1 << 20, BLOCK = 4096 };
static const double CACHED_SECONDS = 60;
static char exists[RANKS * NUMBERS];
static _Alignas(BLOCK) char block[BLOCK];
static int disk;

static int commit(void) { return pwrite(disk, block, BLOCK, 0) == BLOCK && !fdatasync(disk) ? 0 : EIO; }

static struct stat attributes(fuse_ino_t inode) {
  return (struct stat){.st_ino = inode, .st_nlink = 1, .st_mode = (inode < FIRST_FILE ? S_IFDIR : S_IFREG) | 0777};
}

static struct fuse_entry_param entry(const char *name) {
  unsigned rank = 0, number = 0;
  fuse_ino_t inode = 2 + (unsigned char)name[0];
  if (sscanf(name, "f.%u.%u", &rank, &number) == 2) inode = FIRST_FILE + rank % RANKS * NUMBERS + number % NUMBERS;
  return (struct fuse_entry_param){
      .ino = inode, .attr = attributes(inode), .attr_timeout = CACHED_SECONDS, .entry_timeout = CACHED_SECONDS};
}

static void on_lookup(fuse_req_t request, fuse_ino_t parent, const char *name) {
  struct fuse_entry_param found = entry(name);
  if (found.ino < FIRST_FILE || exists[found.ino - FIRST_FILE]) fuse_reply_entry(request, &found);
  else fuse_reply_err(request, ENOENT);
}

static void on_getattr(fuse_req_t request, fuse_ino_t inode, struct fuse_file_info *file) {
  struct stat found = attributes(inode);
  fuse_reply_attr(request, &found, CACHED_SECONDS);
}

static void on_create(fuse_req_t request, fuse_ino_t parent, const char *name, mode_t mode, struct fuse_file_info *file) {
  struct fuse_entry_param made = entry(name);
  if (made.ino < FIRST_FILE || commit()) return (void)fuse_reply_err(request, EIO);
  exists[made.ino - FIRST_FILE] = file->direct_io = 1;
  fuse_reply_create(request, &made, file);
}

static void on_write(fuse_req_t request, fuse_ino_t inode, const char *data, size_t size, off_t at, struct fuse_file_info *file) {
  fuse_reply_write(request, size);
}

static void on_unlink(fuse_req_t request, fuse_ino_t parent, const char *name) {
  fuse_ino_t inode = entry(name).ino;
  if (inode >= FIRST_FILE) exists[inode - FIRST_FILE] = 0;
  fuse_reply_err(request, commit());
}

int main(int count, char **words) {
  struct fuse_lowlevel_ops operations = {
      .lookup = on_lookup, .getattr = on_getattr, .create = on_create, .write = on_write, .unlink = on_unlink};
  struct fuse_args arguments = FUSE_ARGS_INIT(1, words);
  struct fuse_loop_config threads = {.max_idle_threads = 8};
  if (count != 3 || (disk = open(words[1], O_CREAT | O_WRONLY | O_DIRECT, 0600)) < 0 || commit()) return 1;
  struct fuse_session *session = fuse_session_new(&arguments, &operations, sizeof operations, NULL);
  if (!session || fuse_set_signal_handlers(session) || fuse_session_mount(session, words[2])) return 1;
  puts("mounted");
  fflush(stdout);
  fuse_session_loop_mt(session, &threads);
  fuse_session_unmount(session);
}
