/* USRBIO: reads and writes files of a RedFS mount through memory shared with its daemon.
 *
 * Every call that can fail returns 0 or more for success and a negated errno otherwise, and so does
 * a completion; redfs_strerror() explains either. Nothing needs to be aligned.
 *
 * Objects may be destroyed in any order, and destroying NULL does nothing. The daemon drops them
 * when the process ends. In a forked child, inherited mounts and rings answer -ECHILD; inherited
 * buffers and files stay usable with the child's own rings.
 */
#ifndef REDFS_H
#define REDFS_H

#include <stddef.h> /* NOLINT(modernize-deprecated-headers) */
#include <stdint.h> /* NOLINT(modernize-deprecated-headers) */

#ifdef __cplusplus
extern "C" {
#endif

struct timespec; /* NOLINT(readability-identifier-naming) */

typedef struct redfs_mount redfs_mount;
typedef struct redfs_buffer redfs_buffer;
typedef struct redfs_ring redfs_ring;
typedef uint64_t redfs_file;

/* The cause of `error`, which may be negated or not, and the remedy if there is one. */
const char* redfs_strerror(int error);

/* Connects to the mount that holds `path`, which is any readable directory or file.
 * -ENOTTY: it is not on a RedFS mount. A mount handle is thread-safe. */
int redfs_mount_open(const char* path, redfs_mount** mount);
void redfs_mount_close(redfs_mount* mount);

/* Makes zeroed, page-aligned memory that any of this user's rings on the mount can use.
 * -EDQUOT: the user has too many buffers, or too much memory in them. */
int redfs_buffer_create(redfs_mount* mount, size_t size, redfs_buffer** buffer);
void* redfs_buffer_data(const redfs_buffer* buffer);
size_t redfs_buffer_size(const redfs_buffer* buffer);
void redfs_buffer_destroy(redfs_buffer* buffer);

/* Lets this user's rings on the mount do with the file what `fd` may do. It lasts until the file is
 * closed, so keep `fd` open until its requests have completed. -ENOTTY: not on a RedFS mount. */
int redfs_file_register(int fd, redfs_file* file);

#define REDFS_MAX_RING_ENTRIES 32768

/* A write completes only once it is durable, and visible to other mounts. */
#define REDFS_RING_WRITE_THROUGH 1U

/* Makes a ring for up to `entries` requests that have been submitted and not yet collected. One
 * thread at a time may submit to it, and one, which may be another, may wait.
 * -EDQUOT: the user has too many rings. */
int redfs_ring_create(redfs_mount* mount, unsigned entries, unsigned flags, redfs_ring** ring);

/* Does not wait: requests that have started run to their end, and the others are dropped. */
void redfs_ring_destroy(redfs_ring* ring);

typedef enum redfs_operation {
  REDFS_READ = 1,  /* As pread: short only at the end of the file. */
  REDFS_WRITE = 2, /* As pwrite, but never short. A registered file takes its writes in order. */
  REDFS_SYNC = 3   /* As fsync; it covers the writes submitted before it. Uses only `file`. */
} redfs_operation;

typedef struct redfs_request {
  redfs_operation operation;
  redfs_file file;
  uint64_t file_offset;
  const redfs_buffer* buffer;
  size_t buffer_offset;
  size_t length;
  uint64_t user_data; /* Comes back in the completion. */
} redfs_request;

typedef struct redfs_completion {
  uint64_t user_data;
  /* The bytes moved, or: -EBADF, the file is closed, on another mount or not open for this;
   * -EINVAL, the range or the operation is wrong; any error of pread, pwrite or fsync. */
  int64_t result;
} redfs_completion;

/* Starts all of the requests, or none. They run side by side and complete in any order.
 * -EAGAIN: they do not fit until more completions have been collected. */
int redfs_ring_submit(redfs_ring* ring, const redfs_request* requests, unsigned count);

/* Waits for `minimum` completions, or until `deadline` on CLOCK_MONOTONIC unless that is NULL, then
 * collects up to `capacity` and returns how many. The count is under `minimum` if the deadline has
 * passed or an error came first; the error itself is returned only when there are none to collect.
 * -EINTR: a signal handler ran. -ENOTCONN: the daemon has gone. */
int redfs_ring_wait(redfs_ring* ring, redfs_completion* completions, unsigned capacity,
                    unsigned minimum, const struct timespec* deadline);

/* Returns a descriptor, owned by the ring, for poll or epoll. Whenever it is readable or has hung
 * up, call redfs_ring_wait() until that returns fewer than `capacity`. For the waiting thread. */
int redfs_ring_poll_fd(redfs_ring* ring);

#ifdef __cplusplus
}
#endif

#endif /* REDFS_H */
