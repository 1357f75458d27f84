/* Copies a file on a RedFS mount to standard output, with several reads in flight.
 *
 *   cc read_file.c $(pkg-config --cflags --libs redfs) -o read_file
 *   ./read_file /mnt/redfs/data.bin | sha256sum
 */
#include <errno.h>
#include <fcntl.h>
#include <redfs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define DEPTH 16
#define BLOCK_BYTES ((size_t)1 << 20)

static const char* path;

static int64_t Check(int64_t result) {
  if (result >= 0) return result;
  fprintf(stderr, "%s: %s\n", path, redfs_strerror((int)result));
  exit(1);
}

/* Block n of the file goes to slot n % DEPTH of the buffer. */
static void StartRead(redfs_ring* ring, redfs_file file, redfs_buffer* buffer, uint64_t block) {
  const redfs_request request = {.operation = REDFS_READ,
                                 .file = file,
                                 .file_offset = block * BLOCK_BYTES,
                                 .buffer = buffer,
                                 .buffer_offset = block % DEPTH * BLOCK_BYTES,
                                 .length = BLOCK_BYTES,
                                 .user_data = block % DEPTH};
  Check(redfs_ring_submit(ring, &request, 1));
}

int main(int argc, char** argv) {
  if (argc != 2) {
    fprintf(stderr, "usage: read_file FILE\n");
    return 2;
  }
  path = argv[1];
  const int fd = open(path, O_RDONLY);
  if (fd < 0) Check(-errno);

  redfs_mount* mount;
  redfs_buffer* buffer;
  redfs_ring* ring;
  redfs_file file;
  Check(redfs_mount_open(path, &mount));
  Check(redfs_buffer_create(mount, DEPTH * BLOCK_BYTES, &buffer));
  Check(redfs_ring_create(mount, DEPTH, 0, &ring));
  Check(redfs_file_register(fd, &file));

  for (uint64_t block = 0; block < DEPTH; ++block) StartRead(ring, file, buffer, block);

  /* Completions come in any order, and the output must not. */
  bool ready[DEPTH] = {false};
  size_t sizes[DEPTH];
  for (uint64_t block = 0;; ++block) {
    const size_t slot = block % DEPTH;
    while (!ready[slot]) {
      redfs_completion done[DEPTH];
      const int64_t count = Check(redfs_ring_wait(ring, done, DEPTH, 1, NULL));
      for (int i = 0; i < count; ++i) {
        sizes[done[i].user_data] = Check(done[i].result);
        ready[done[i].user_data] = true;
      }
    }
    const char* data = (const char*)redfs_buffer_data(buffer) + slot * BLOCK_BYTES;
    if (fwrite(data, 1, sizes[slot], stdout) != sizes[slot]) Check(-errno);
    if (sizes[slot] < BLOCK_BYTES) break;
    ready[slot] = false;
    StartRead(ring, file, buffer, block + DEPTH);
  }

  redfs_ring_destroy(ring);
  redfs_buffer_destroy(buffer);
  redfs_mount_close(mount);
  close(fd);
  if (fflush(stdout) != 0) Check(-errno);
  return 0;
}
