// Preloaded, it refuses to make a file or a folder under OVER_QUOTA, as a disk does that has room but not for this user.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int refused(const char *path, int is_new) {
    const char *folder = getenv("OVER_QUOTA");
    if (!is_new || !folder || strncmp(path, folder, strlen(folder))) return 0;
    errno = EDQUOT;
    return 1;
}

int open64(const char *path, int flags, ...) {
    va_list more;
    va_start(more, flags);
    int mode = va_arg(more, int);
    va_end(more);
    if (refused(path, (flags & O_TMPFILE) == O_TMPFILE || (flags & O_CREAT && access(path, F_OK)))) return -1;
    return ((int (*)(const char *, int, ...))dlsym(RTLD_NEXT, "open64"))(path, flags, mode);
}

int open(const char *path, int flags, ...) __attribute__((alias("open64")));

int mkdir(const char *path, mode_t mode) {
    if (refused(path, access(path, F_OK))) return -1;
    return ((int (*)(const char *, mode_t))dlsym(RTLD_NEXT, "mkdir"))(path, mode);
}
