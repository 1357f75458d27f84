/* The USRBIO interface of DeepSeek's 3FS, served by RedFS. Names, layouts and error conventions are
 * fixed by programs that were built for 3FS; new programs are better off with redfs.h.
 *
 * An iov is a data buffer shared with the daemon, and an ior a request ring. The caller allocates
 * the structs. Unless stated, calls return 0 or -errno. `numa` is a node to prefer, or -1.
 */
#ifndef HF3FS_USRBIO_H
#define HF3FS_USRBIO_H

#include <stdbool.h> /* NOLINT(modernize-deprecated-headers) */
#include <stdint.h>  /* NOLINT(modernize-deprecated-headers) */
#include <sys/types.h>

#ifdef __cplusplus
extern "C" {
#endif

#define HF3FS_SUPER_MAGIC 0x8f3f5fff

#define HF3FS_IOR_ALLOW_READ_UNCOMMITTED 1 /* Has no effect. */
#define HF3FS_IOR_FORBID_READ_HOLES 2      /* A read that meets a hole fails with -ENODATA. */

struct timespec; /* NOLINT(readability-identifier-naming) */

typedef void* hf3fs_iov_handle;
typedef void* hf3fs_ior_handle;

struct hf3fs_iov {
  uint8_t* base;
  hf3fs_iov_handle iovh;
  char id[16];
  char mount_point[256];
  size_t size;
  size_t block_size; /* Requests may cross blocks. */
  int numa;
};

struct hf3fs_ior {
  struct hf3fs_iov iov;
  hf3fs_ior_handle iorh;
  char mount_point[256];
  bool for_read;
  int io_depth; /* These three are hints: a request starts as soon as it is submitted. */
  int priority;
  int timeout;
  uint64_t flags;
};

struct hf3fs_cqe {
  int32_t index; /* What hf3fs_prep_io() returned. */
  int32_t reserved;
  int64_t result; /* Bytes, or -errno. */
  const void* userdata;
};

bool hf3fs_is_hf3fs(int fd);

/* Returns the length of the mount point that holds `path` plus one, and stores it if that is at
 * most `size`. Returns -1 if there is none. */
int hf3fs_extract_mount_point(char* hf3fs_mount_point, int size, const char* path);

int hf3fs_iovcreate(struct hf3fs_iov* iov, const char* hf3fs_mount_point, size_t size,
                    size_t block_size, int numa);
/* Maps an iov that another process of this user has registered with the same `block_size`. */
int hf3fs_iovopen(struct hf3fs_iov* iov, const uint8_t id[16], const char* hf3fs_mount_point,
                  size_t size, size_t block_size, int numa);
/* Only fills `iov`, for memory that the caller has linked into 3fs-virt/iovs. */
int hf3fs_iovwrap(struct hf3fs_iov* iov, void* base, const uint8_t id[16],
                  const char* hf3fs_mount_point, size_t size, size_t block_size, int numa);
/* In the creator: makes later calls of hf3fs_iovopen() fail. */
void hf3fs_iovunlink(struct hf3fs_iov* iov);
/* Unregisters the iov for every process, and unmaps it. */
void hf3fs_iovdestroy(struct hf3fs_iov* iov);

size_t hf3fs_ior_size(int entries);

/* A ring is for reads or for writes. A write is durable, and visible everywhere, on completion. */
int hf3fs_iorcreate(struct hf3fs_ior* ior, const char* hf3fs_mount_point, int entries,
                    bool for_read, int io_depth, int numa);
int hf3fs_iorcreate2(struct hf3fs_ior* ior, const char* hf3fs_mount_point, int entries,
                     bool for_read, int io_depth, int priority, int numa);
int hf3fs_iorcreate3(struct hf3fs_ior* ior, const char* hf3fs_mount_point, int entries,
                     bool for_read, int io_depth, int priority, int timeout, int numa);
int hf3fs_iorcreate4(struct hf3fs_ior* ior, const char* hf3fs_mount_point, int entries,
                     bool for_read, int io_depth, int timeout, int numa, uint64_t flags);
void hf3fs_iordestroy(struct hf3fs_ior* ior);
int hf3fs_io_entries(const struct hf3fs_ior* ior);

/* Returns 0 or less for success, which may stand for `fd`, and a POSITIVE errno for failure. */
int hf3fs_reg_fd(int fd, uint64_t flags);
void hf3fs_dereg_fd(int fd);

/* Returns the request's index, or -errno; -EAGAIN if the ring is full. `ptr` lies within `iov`. */
int hf3fs_prep_io(const struct hf3fs_ior* ior, const struct hf3fs_iov* iov, bool read, void* ptr,
                  int fd, size_t off, uint64_t len, const void* userdata);
int hf3fs_submit_ios(const struct hf3fs_ior* ior);
/* Waits for `min_results` completions, or until `abs_timeout` on CLOCK_REALTIME unless that is
 * NULL. Returns the count, or -errno. What one call returns is in the order of preparation. */
int hf3fs_wait_for_ios(const struct hf3fs_ior* ior, struct hf3fs_cqe* cqes, int cqec,
                       int min_results, const struct timespec* abs_timeout);

/* These two return 0 or a POSITIVE errno. */
int hf3fs_hardlink(const char* target, const char* link_name);
/* Frees up to 1,000 ranges [start[i], end[i]). */
int hf3fs_punchhole(int fd, int n, const size_t* start, const size_t* end, size_t flags);

#ifdef __cplusplus
}
#endif

#endif /* HF3FS_USRBIO_H */
