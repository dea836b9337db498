/* Finds the file that a name means: the overlay's if it has one, and else the real one. */
#include "sandbox.h"

#include <stdlib.h>

#define MOST_LINKS 40

Settings settings;

static void read_setting(char *out, const char *variable) {
    const char *value = getenv(variable);
    join(out, value ? value : "", "");
}

EXPORTED __attribute__((constructor)) void din_parallel_configure_sandbox(void) {
    const char *since = getenv("DIN_PARALLEL_WATCH_SINCE");
    settings.since_ns = since ? atoll(since) : 0;
    read_setting(settings.log, "DIN_PARALLEL_WATCH_LOG");
    read_setting(settings.originals, "DIN_PARALLEL_WATCH_ORIGINALS");
    read_setting(settings.exempt, "DIN_PARALLEL_OVERLAY_EXEMPT");
    read_setting(settings.overlay, "DIN_PARALLEL_OVERLAY");
    note_environment();
}

bool join(char *out, const char *first, const char *second) {
    size_t head = strlen(first), tail = strlen(second);
    if (head + tail >= PATH_MAX) return errno = ENAMETOOLONG, false;
    memmove(out + head, second, tail + 1);
    memmove(out, first, head);
    return true;
}

/* A short name for a path, by FNV-1a. */
bool by_digest(char *out, const char *directory, const char *path) {
    unsigned long long digest = 0xcbf29ce484222325;
    for (; *path; path++) digest = (digest ^ (unsigned char)*path) * 0x100000001b3;
    char name[18];
    snprintf(name, sizeof name, "/%016llx", digest);
    return join(out, directory, name);
}

/* An overlay that is gone has been committed if the process is watched. If it is not, the process
 * has outlived its job, and must still not reach the real files. */
bool has_overlay(void) {
    struct stat status;
    if (*settings.overlay && *settings.log && raw_lstat(settings.overlay, &status))
        *settings.overlay = 0;
    return *settings.overlay;
}

const char *without_overlay(const char *path) {
    if (!lies_in(path, settings.overlay)) return path;
    path += strlen(settings.overlay);
    return *path ? path : "/";
}

bool is_marked(const char *marks, const char *path) {
    char name[PATH_MAX];
    struct stat status;
    return join(name, settings.overlay, marks) && by_digest(name, name, path) &&
           !raw_lstat(name, &status);
}

/* Whether the process has removed the real file, or a directory above it. */
bool is_covered(const char *path) {
    char above[PATH_MAX];
    for (join(above, path, ""); *above; *strrchr(above, '/') = 0)
        if (is_marked(".removed", above)) return true;
    return false;
}

static bool is_exempt(const char *path, const char *name) {
    /* Where Open MPI and multiprocessing keep their sockets, and CUDA its compiled kernels. */
    return starts_with(name, "ompi.") || starts_with(name, "pymp-") || !strcmp(name, ".nv") ||
           !strcmp(path, "/dev") || !strcmp(path, "/proc") || !strcmp(path, "/sys") ||
           !strcmp(path, settings.exempt);
}

static bool absolute(int directory, const char *given, char *out) {
    char base[PATH_MAX] = "";
    if (*given == '/') return join(out, without_overlay(given), "");
    if (directory == AT_FDCWD) {
        if (syscall(SYS_getcwd, base, sizeof base) < 0) return false;
    } else {
        snprintf(out, PATH_MAX, "/proc/self/fd/%d", directory);
        raw_readlink(out, base);
    }
    if (*base != '/') return errno = ENOTDIR, false;
    return join(out, without_overlay(base), "/") && join(out, out, given);
}

/* Look at the last name of a place whose directory has been found. */
static void descend(Place *place, bool is_last) {
    char target[PATH_MAX];
    if (!raw_lstat(place->actual, &place->status) && place->is_copy) {
        if (!S_ISLNK(place->status.st_mode) || !raw_readlink(place->actual, target)) return;
        if (!lies_in(target, REAL)) return;
        join(place->actual, target + strlen(REAL), "");
        place->is_copy = false;
        raw_lstat(place->actual, &place->status);
        /* A file that was moved here, or put here, is not the one that may be hidden. */
        if (strcmp(place->actual, place->path)) return;
    } else if (place->is_copy && !raw_lstat(place->path, &place->status)) {
        if (is_covered(place->path)) {
            place->status.st_mode = 0;
            return;
        }
        join(place->actual, place->path, "");
        place->is_copy = false;
    }
    if (*settings.overlay && is_last && !place->is_copy && place->status.st_mode &&
        is_marked(".hidden", place->path)) {
        place->status.st_mode = 0;
        place->is_copy = join(place->actual, settings.overlay, place->path);
    }
}

bool resolve(int directory, const char *given, bool follows, Place *place) {
    char rest[PATH_MAX], target[PATH_MAX];
    if (!absolute(directory, given, rest)) return false;
    for (int links = 0; links <= MOST_LINKS;) {
        *place->path = 0;
        place->is_exempt = false;
        place->is_copy = *settings.overlay;
        place->status.st_mode = S_IFDIR;
        join(place->actual, settings.overlay, "");
        for (char *next = rest;;) {
            next += strspn(next, "/");
            if (!*next) return *place->actual || join(place->actual, "/", "");
            if (!S_ISDIR(place->status.st_mode))
                return errno = place->status.st_mode ? ENOTDIR : ENOENT, false;
            size_t length = strcspn(next, "/");
            memcpy(target + 1, next, length);
            *target = '/', target[length + 1] = 0, next += length;
            if (!strcmp(target, "/.")) continue;
            if (!strcmp(target, "/..")) {
                if (*place->path) *strrchr(place->path, '/') = 0;
                join(rest, place->path, next);
                break;
            }
            if (!join(place->path, place->path, target)) return false;
            if (!join(place->actual, place->actual, target)) return false;
            if (is_exempt(place->path, target + 1)) {
                place->is_exempt = true;
                return join(place->actual, place->path, next);
            }
            descend(place, !next[strspn(next, "/")]);
            if (S_ISLNK(place->status.st_mode) && (follows || *next)) {
                raw_readlink(place->actual, target);
                strrchr(place->path, '/')[1] = 0;
                if (*target != '/' && !join(target, place->path, target)) return false;
                if (!join(rest, target, next)) return false;
                links++;
                break;
            }
        }
    }
    return errno = ELOOP, false;
}
