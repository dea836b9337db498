/* Stands between a process and the C library's file functions. It has two modes.
 *
 * In an overlay, the process sees the real files, and all that it changes goes to a directory of
 * its own. When it is watched, it changes the real files, and each change is logged first.
 * din_parallel/sandbox/ sets the modes up, and describes what they store.
 *
 * Nothing here allocates or locks, since it may run between fork and exec.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define EXPORTED __attribute__((visibility("default")))
/* The C library's own function of that name. */
#define NEXT(name) ({ static __typeof__(name) *next; next ?: (next = dlsym(RTLD_NEXT, #name)); })
/* Names a real file whatever the mode. In an overlay, a link to such a name stands for the file. */
#define REAL "/proc/self/root"

typedef const char *Path;

/* What a call is about to do with a path. The letters are those of the log. */
typedef enum {
    LOOK = 'l',
    LIST = 's',      /* Open it, perhaps as a directory. */
    CHANGE = 'c',    /* Its mode or times, or its content if it exists. */
    WRITE = 'w',     /* Change it, or create it. */
    APPEND = 'a',    /* As that, but only at its end. */
    OVERWRITE = 'o', /* As that, but nothing of its content is needed. */
    CREATE = 'n',    /* Fail if it exists. */
    REMOVE = 'r',
    MOVE_FROM = 'f',
    MOVE_TO = 't',
} Intent;

typedef struct {
    /* The name that the process knows, absolute and without links. */
    char path[PATH_MAX];
    /* What to give the kernel instead. */
    char actual[PATH_MAX];
    /* Its mode is 0 if there is no such file. */
    struct stat status;
    /* Whether `actual` is in the overlay, and whether the path is one that is left alone. */
    bool is_copy, is_exempt;
} Place;

typedef struct {
    char overlay[PATH_MAX], log[PATH_MAX], originals[PATH_MAX], exempt[PATH_MAX];
    /* Only a file that is older than this is an original. */
    long long since_ns;
} Settings;

extern Settings settings;

/* paths.c */
bool join(char *out, const char *first, const char *second);
bool by_digest(char *out, const char *directory, const char *path);
bool has_overlay(void);
const char *without_overlay(const char *path);
bool is_marked(const char *marks, const char *path);
bool is_covered(const char *path);
bool resolve(int directory, const char *given, bool follows, Place *place);

/* programs.c */
void note_environment(void);

/* changes.c */
const char *route(int directory, const char *given, Intent intent, bool follows, Place *place);
int routed_away(int result, const Place *place);

/* These go straight to the kernel, so that they are not routed again. */
static inline int raw_lstat(const char *path, struct stat *status) {
    int result = syscall(SYS_newfstatat, AT_FDCWD, path, status, AT_SYMLINK_NOFOLLOW);
    if (result) status->st_mode = 0;
    return result;
}

static inline bool raw_readlink(const char *path, char *out) {
    long length = syscall(SYS_readlinkat, AT_FDCWD, path, out, PATH_MAX - 1);
    out[length < 0 ? 0 : length] = 0;
    return length > 0;
}

static inline int raw_open(const char *path, int flags, mode_t mode) {
    return syscall(SYS_openat, AT_FDCWD, path, flags | O_CLOEXEC, mode);
}

static inline bool starts_with(const char *text, const char *prefix) {
    return !strncmp(text, prefix, strlen(prefix));
}

static inline bool lies_in(const char *path, const char *directory) {
    size_t length = strlen(directory);
    return length && !strncmp(path, directory, length) && (!path[length] || path[length] == '/');
}
