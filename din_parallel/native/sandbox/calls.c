/* The C library's functions that take a path. Each routes its paths, and calls the real one.
 *
 * The library's functions do not call each other through these names, so all are listed.
 */
#include "sandbox.h"

#include <dirent.h>
#include <stdarg.h>
#include <stdlib.h>
#include <sys/statfs.h>
#include <sys/statvfs.h>
#include <sys/time.h>
#include <sys/xattr.h>
#include <utime.h>

#define FOLLOWS(flags) (!((flags) & AT_SYMLINK_NOFOLLOW))

/* `parameters` has a `path`, which is relative to `at`. */
#define ROUTED(type, failure, name, parameters, arguments, at, intent, follows) \
    EXPORTED type name parameters {                                             \
        Place place;                                                            \
        if (!(path = route(at, path, intent, follows, &place))) return failure; \
        return NEXT(name) arguments;                                            \
    }
#define PLAIN(name, intent, follows, ...) \
    ROUTED(int, -1, name, __VA_ARGS__, AT_FDCWD, intent, follows)
#define AT(name, intent, follows, ...) ROUTED(int, -1, name, __VA_ARGS__, at, intent, follows)

#define STATS(bits)                                                                               \
    PLAIN(stat##bits, LOOK, true, (Path path, struct stat##bits *s), (path, s))                   \
    PLAIN(lstat##bits, LOOK, false, (Path path, struct stat##bits *s), (path, s))                 \
    AT(fstatat##bits, LOOK, FOLLOWS(f), (int at, Path path, struct stat##bits *s, int f),         \
       (at, path, s, f))                                                                          \
    PLAIN(statfs##bits, LOOK, true, (Path path, struct statfs##bits *s), (path, s))               \
    PLAIN(statvfs##bits, LOOK, true, (Path path, struct statvfs##bits *s), (path, s))             \
    PLAIN(truncate##bits, CHANGE, true, (Path path, off##bits##_t size), (path, size))            \
    /* What was built before glibc 2.33 calls these, which later ones keep but do not declare. */ \
    EXPORTED int __fxstatat##bits(int version, int at, Path path, struct stat##bits *s, int f) {  \
        Place place;                                                                              \
        path = route(at, path, LOOK, FOLLOWS(f), &place);                                         \
        return path ? syscall(SYS_newfstatat, at, path, s, f) : -1;                               \
    }                                                                                             \
    EXPORTED int __xstat##bits(int version, Path path, struct stat##bits *s) {                    \
        return __fxstatat##bits(version, AT_FDCWD, path, s, 0);                                   \
    }                                                                                             \
    EXPORTED int __lxstat##bits(int version, Path path, struct stat##bits *s) {                   \
        return __fxstatat##bits(version, AT_FDCWD, path, s, AT_SYMLINK_NOFOLLOW);                 \
    }
STATS()
STATS(64)

#if __GLIBC_PREREQ(2, 28)
AT(statx, LOOK, FOLLOWS(f), (int at, Path path, int f, unsigned mask, struct statx *s),
   (at, path, f, mask, s))
#endif
PLAIN(access, LOOK, true, (Path path, int mode), (path, mode))
PLAIN(eaccess, LOOK, true, (Path path, int mode), (path, mode))
PLAIN(euidaccess, LOOK, true, (Path path, int mode), (path, mode))
AT(faccessat, LOOK, FOLLOWS(f), (int at, Path path, int mode, int f), (at, path, mode, f))
PLAIN(chdir, LOOK, true, (Path path), (path))
ROUTED(DIR *, NULL, opendir, (Path path), (path), AT_FDCWD, LIST, true)
ROUTED(ssize_t, -1, readlink, (Path path, char *out, size_t n), (path, out, n), AT_FDCWD, LOOK,
       false)
ROUTED(ssize_t, -1, readlinkat, (int at, Path path, char *out, size_t n), (at, path, out, n), at,
       LOOK, false)

PLAIN(mkdir, CREATE, false, (Path path, mode_t mode), (path, mode))
AT(mkdirat, CREATE, false, (int at, Path path, mode_t mode), (at, path, mode))
PLAIN(mkfifo, CREATE, false, (Path path, mode_t mode), (path, mode))
PLAIN(symlink, CREATE, false, (Path target, Path path), (target, path))
AT(symlinkat, CREATE, false, (Path target, int at, Path path), (target, at, path))

PLAIN(chmod, CHANGE, true, (Path path, mode_t mode), (path, mode))
AT(fchmodat, CHANGE, FOLLOWS(f), (int at, Path path, mode_t mode, int f), (at, path, mode, f))
PLAIN(chown, CHANGE, true, (Path path, uid_t user, gid_t group), (path, user, group))
PLAIN(lchown, CHANGE, false, (Path path, uid_t user, gid_t group), (path, user, group))
AT(fchownat, CHANGE, FOLLOWS(f), (int at, Path path, uid_t user, gid_t group, int f),
   (at, path, user, group, f))
PLAIN(utime, CHANGE, true, (Path path, const struct utimbuf *times), (path, times))
PLAIN(utimes, CHANGE, true, (Path path, const struct timeval times[2]), (path, times))
AT(utimensat, CHANGE, FOLLOWS(f), (int at, Path path, const struct timespec times[2], int f),
   (at, path, times, f))

#define ATTRIBUTES(l, follows)                                                                     \
    ROUTED(ssize_t, -1, l##getxattr, (Path path, Path name, void *out, size_t n),                  \
           (path, name, out, n), AT_FDCWD, LOOK, follows)                                          \
    ROUTED(ssize_t, -1, l##listxattr, (Path path, char *out, size_t n), (path, out, n), AT_FDCWD,  \
           LOOK, follows)                                                                          \
    PLAIN(l##setxattr, CHANGE, follows, (Path path, Path name, const void *to, size_t n, int f),   \
          (path, name, to, n, f))                                                                  \
    PLAIN(l##removexattr, CHANGE, follows, (Path path, Path name), (path, name))
ATTRIBUTES(, true)
ATTRIBUTES(l, false)

static Intent intent_of_flags(int flags) {
    bool writes = (flags & O_ACCMODE) != O_RDONLY;
    if ((flags & O_TMPFILE) == O_TMPFILE) return LOOK;
    if (flags & O_CREAT && flags & O_EXCL) return CREATE;
    if (flags & O_CREAT) return flags & O_TRUNC ? OVERWRITE : flags & O_APPEND ? APPEND : WRITE;
    return writes || flags & O_TRUNC ? CHANGE : LIST;
}

static Intent intent_of_mode(const char *mode) {
    if (*mode == 'r') return strchr(mode, '+') ? CHANGE : LOOK;
    return strchr(mode, 'x') ? CREATE : *mode == 'w' ? OVERWRITE : APPEND;
}

static int opened(int at, Path path, int flags, mode_t mode) {
    Place place;
    Intent intent = intent_of_flags(flags);
    path = route(at, path, intent, intent != CREATE && !(flags & O_NOFOLLOW), &place);
    return path ? NEXT(openat)(at, path, flags, mode) : -1;
}

#define MODE(flags)                      \
    ({                                   \
        va_list more;                    \
        va_start(more, flags);           \
        mode_t mode = va_arg(more, int); \
        va_end(more);                    \
        mode;                            \
    })

#define OPENS(bits)                                                                               \
    EXPORTED int open##bits(Path path, int f, ...) { return opened(AT_FDCWD, path, f, MODE(f)); } \
    EXPORTED int openat##bits(int at, Path p, int f, ...) { return opened(at, p, f, MODE(f)); }   \
    EXPORTED int __open##bits##_2(Path path, int f) { return opened(AT_FDCWD, path, f, 0); }      \
    EXPORTED int __openat##bits##_2(int at, Path path, int f) { return opened(at, path, f, 0); }  \
    PLAIN(creat##bits, OVERWRITE, true, (Path path, mode_t mode), (path, mode))                   \
    ROUTED(FILE *, NULL, fopen##bits, (Path path, Path mode), (path, mode), AT_FDCWD,             \
           intent_of_mode(mode), true)                                                            \
    EXPORTED FILE *freopen##bits(Path path, Path mode, FILE *stream) {                            \
        Place place;                                                                              \
        if (path && !(path = route(AT_FDCWD, path, intent_of_mode(mode), true, &place)))          \
            return NULL;                                                                          \
        return NEXT(freopen##bits)(path, mode, stream);                                           \
    }                                                                                             \
    /* A link in the overlay stands for a file of any kind, so the caller has to ask. */          \
    EXPORTED struct dirent##bits *readdir##bits(DIR *directory) {                                 \
        struct dirent##bits *entry = NEXT(readdir##bits)(directory);                              \
        if (entry && *settings.overlay && entry->d_type == DT_LNK) entry->d_type = DT_UNKNOWN;    \
        return entry;                                                                             \
    }                                                                                             \
    EXPORTED int mkstemp##bits(char *name) { return temporary(name, 0, 0); }                      \
    EXPORTED int mkostemp##bits(char *name, int f) { return temporary(name, 0, f); }              \
    EXPORTED int mkstemps##bits(char *name, int tail) { return temporary(name, tail, 0); }        \
    EXPORTED int mkostemps##bits(char *name, int tail, int f) { return temporary(name, tail, f); }

/* The real function fills in the six letters before the last `tail`. */
static void take_letters(char *pattern, const char *made, int tail) {
    if (made != pattern) memcpy(strchr(pattern, 0) - tail - 6, strchr(made, 0) - tail - 6, 6);
}

static int temporary(char *pattern, int tail, int flags) {
    Place place;
    char *made = (char *)route(AT_FDCWD, pattern, CREATE, false, &place);
    int file = made ? NEXT(mkostemps)(made, tail, flags) : -1;
    if (file >= 0) take_letters(pattern, made, tail);
    return file;
}

OPENS()
OPENS(64)

EXPORTED char *mkdtemp(char *pattern) {
    Place place;
    char *made = (char *)route(AT_FDCWD, pattern, CREATE, false, &place);
    if (!made || !NEXT(mkdtemp)(made)) return NULL;
    take_letters(pattern, made, 0);
    return pattern;
}

EXPORTED int unlinkat(int at, Path path, int flags) {
    Place place;
    path = route(at, path, REMOVE, false, &place);
    return path ? routed_away(NEXT(unlinkat)(at, path, flags), &place) : -1;
}

EXPORTED int unlink(Path path) { return unlinkat(AT_FDCWD, path, 0); }
EXPORTED int rmdir(Path path) { return unlinkat(AT_FDCWD, path, AT_REMOVEDIR); }
EXPORTED int remove(Path path) { return !unlink(path) ? 0 : errno == EISDIR ? rmdir(path) : -1; }

EXPORTED int renameat2(int old_at, Path old, int new_at, Path new, unsigned flags) {
    Place from, to;
    if (!(old = route(old_at, old, MOVE_FROM, false, &from))) return -1;
    if (!(new = route(new_at, new, MOVE_TO, false, &to))) return -1;
    /* Between the overlay and an exempt place, as between file systems, the caller must copy. */
    if (from.is_copy != to.is_copy) return errno = EXDEV, -1;
    if (!flags) return routed_away(NEXT(renameat)(old_at, old, new_at, new), &from);
    return routed_away(syscall(SYS_renameat2, old_at, old, new_at, new, flags), &from);
}

EXPORTED int renameat(int old_at, Path old, int new_at, Path new) {
    return renameat2(old_at, old, new_at, new, 0);
}

EXPORTED int rename(Path old, Path new) { return renameat2(AT_FDCWD, old, AT_FDCWD, new, 0); }

EXPORTED int linkat(int old_at, Path old, int new_at, Path new, int flags) {
    Place from, to;
    /* A second name for a real file would let a write through. */
    Intent intent = has_overlay() ? CHANGE : LOOK;
    if (!(old = route(old_at, old, intent, flags & AT_SYMLINK_FOLLOW, &from))) return -1;
    if (!(new = route(new_at, new, CREATE, false, &to))) return -1;
    return NEXT(linkat)(old_at, old, new_at, new, flags);
}

EXPORTED int link(Path old, Path new) { return linkat(AT_FDCWD, old, AT_FDCWD, new, 0); }

EXPORTED char *getcwd(char *out, size_t size) {
    if ((out = NEXT(getcwd)(out, size))) {
        const char *known = without_overlay(out);
        memmove(out, known, strlen(known) + 1);
    }
    return out;
}

EXPORTED char *realpath(Path path, char *out) {
    Place place;
    bool is_routed = has_overlay() && *path;
    if (is_routed && !resolve(AT_FDCWD, path, true, &place)) return NULL;
    /* An old version of the real function, which dlsym may give, needs a buffer. */
    if (!is_routed || place.is_exempt) {
        if (!NEXT(realpath)(is_routed ? place.actual : path, place.path)) return NULL;
    } else if (!place.status.st_mode) {
        return errno = ENOENT, NULL;
    }
    path = *place.path ? place.path : "/";
    return out ? strcpy(out, path) : strdup(path);
}
