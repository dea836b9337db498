/* Prepares for what a call is about to do: copies a file into the overlay, or logs the change. */
#include "sandbox.h"

#include <dirent.h>
#include <sys/sendfile.h>

/* A larger file is most likely a data set, and no model or log. NumPy and HDF5 open those for
 * writing in place even to read them. */
static bool is_data_set(Intent intent, const struct stat *status) {
    return status->st_size > (intent == CHANGE || intent == WRITE ? 1LL << 24 : 1LL << 30);
}

static int raw_symlink(const char *target, const char *path) {
    return syscall(SYS_symlinkat, target, AT_FDCWD, path);
}

static int raw_link(const char *source, const char *path) {
    return syscall(SYS_linkat, AT_FDCWD, source, AT_FDCWD, path, 0);
}

static int raw_unlink(const char *path) { return syscall(SYS_unlinkat, AT_FDCWD, path, 0); }

static void drop_stand_in(const char *path) {
    char target[PATH_MAX];
    if (raw_readlink(path, target) && lies_in(target, REAL)) raw_unlink(path);
}

/* The copy appears whole or not at all, and never replaces one that another process has made. */
static bool copy(const Place *source, bool with_content, const char *beside, const char *path) {
    char draft[PATH_MAX], suffix[32];
    snprintf(suffix, sizeof suffix, ".%ld", syscall(SYS_gettid));
    if (!join(draft, beside, suffix)) return false;
    int from = with_content ? raw_open(source->actual, O_RDONLY, 0) : 0;
    int to = from < 0 ? -1 : raw_open(draft, O_WRONLY | O_CREAT | O_TRUNC, 0600);
    ssize_t sent = to < 0 ? -1 : with_content;
    while (sent > 0) sent = sendfile(to, from, NULL, 1 << 30);
    if (!sent) {
        struct timespec times[] = {source->status.st_atim, source->status.st_mtim};
        fchmod(to, source->status.st_mode & 07777);
        futimens(to, times);
        drop_stand_in(path);
        sent = raw_link(draft, path) && errno != EEXIST ? -1 : 0;
    }
    int failure = errno;
    raw_unlink(draft);
    if (to >= 0) close(to);
    if (with_content && from >= 0) close(from);
    return errno = failure, !sent;
}

/* Make the overlay's directories down to `path`, which has a slash after each. */
static bool make_directories(const char *path) {
    char name[PATH_MAX];
    struct stat status;
    if (!join(name, settings.overlay, path)) return false;
    char *inside = name + strlen(settings.overlay);
    for (char *end = strchr(inside + 1, '/'); end; *end = '/', end = strchr(end + 1, '/')) {
        *end = 0;
        if (!raw_lstat(name, &status) && S_ISDIR(status.st_mode)) continue;
        drop_stand_in(name);
        mode_t mode = raw_lstat(inside, &status) ? 0777 : (status.st_mode & 07777) | S_IRWXU;
        if (syscall(SYS_mkdirat, AT_FDCWD, name, mode) && errno != EEXIST) return false;
    }
    return true;
}

static bool make_directory(const char *path) {
    char name[PATH_MAX];
    return join(name, path, "/") && make_directories(name);
}

/* Give a directory of the overlay a link for each real file that it shows, so that it can be read.
 * One that is about to move needs that for all the directories in it too. */
static bool fill(const char *path, bool deeply) {
    char name[PATH_MAX], link[PATH_MAX], entries[4096] __attribute__((aligned(8)));
    bool is_whole = make_directory(path);
    int real = is_covered(path) ? -1 : raw_open(*path ? path : "/", O_RDONLY | O_DIRECTORY, 0);
    if (real < 0) return is_whole;
    long size;
    while (is_whole && (size = syscall(SYS_getdents64, real, entries, sizeof entries)) > 0)
        for (long at = 0; is_whole && at < size;) {
            const struct dirent64 *found = (struct dirent64 *)(entries + at);
            const char *entry = found->d_name;
            at += found->d_reclen;
            struct stat status;
            if (!strcmp(entry, ".") || !strcmp(entry, "..")) continue;
            is_whole = join(name, path, "/") && join(name, name, entry) &&
                       join(link, settings.overlay, name);
            if (!is_whole || is_marked(".removed", name) || is_marked(".hidden", name)) continue;
            if (deeply && !raw_lstat(name, &status) && S_ISDIR(status.st_mode))
                is_whole = fill(name, true);
            else
                is_whole = join(name, REAL, name) && (!raw_symlink(name, link) || errno == EEXIST);
        }
    close(real);
    return is_whole;
}

static bool may_change_directory_of(const Place *place) {
    char name[PATH_MAX];
    join(name, place->path, "");
    strrchr(name, '/')[1] = 0;
    return !syscall(SYS_faccessat, AT_FDCWD, name, W_OK) || errno == ENOENT || errno == ENOTDIR;
}

static bool prepare_overlay(Intent intent, Place *place) {
    char name[PATH_MAX];
    mode_t kind = place->status.st_mode;
    bool is_entry = intent == REMOVE || intent == MOVE_FROM || intent == MOVE_TO;
    if (intent == CREATE && kind) return true;
    if (intent == LOOK || intent == LIST) {
        if (!S_ISDIR(kind) || (intent == LOOK && place->is_copy)) return true;
        /* Even a directory that nothing was written to may have hidden files. It must be the same
         * one by its name as by its descriptor. */
        if (!place->is_copy && !is_marked(".hiding", place->path)) return true;
        return fill(place->path, false) && join(place->actual, settings.overlay, place->path);
    }
    if (!kind && (intent == CHANGE || intent == REMOVE || intent == MOVE_FROM))
        return errno = ENOENT, false;
    if (!*place->path || !join(name, settings.overlay, place->path)) return errno = EBUSY, false;
    if ((is_entry || !kind) && !may_change_directory_of(place)) return false;
    if (!make_directories(place->path)) return false;
    if (!kind) {
        drop_stand_in(name);
    } else if (S_ISDIR(kind)) {
        if (!(is_entry ? fill(place->path, intent == MOVE_FROM) : make_directory(place->path)))
            return false;
    } else if (!place->is_copy && (is_entry || S_ISLNK(kind))) {
        if (!join(place->actual, REAL, place->actual)) return false;
        if (raw_symlink(place->actual, name) && errno != EEXIST) return false;
    } else if (!place->is_copy) {
        /* A pipe or a device keeps nothing that could be lost. */
        if (!S_ISREG(kind)) return true;
        if (intent != CHANGE && syscall(SYS_faccessat, AT_FDCWD, place->actual, W_OK)) return false;
        /* A replay goes on to change the real files anyway. */
        if (*settings.log && intent != OVERWRITE && is_data_set(intent, &place->status))
            return true;
        if (!copy(place, intent != OVERWRITE, settings.overlay, name)) return false;
    }
    return place->is_copy = join(place->actual, name, "");
}

static void log_change(Intent intent, const Place *place) {
    char name[PATH_MAX + 2];
    const struct stat *status = &place->status;
    bool needs_file = intent == CHANGE || intent == REMOVE || intent == MOVE_FROM;
    if (!*settings.log || intent == LOOK || intent == LIST || place->is_exempt) return;
    if (status->st_mode ? intent == CREATE : needs_file) return;
    long long written_ns = status->st_mtim.tv_sec * 1000000000LL + status->st_mtim.tv_nsec;
    struct stat kept;
    if (!*settings.overlay && S_ISREG(status->st_mode) && written_ns < settings.since_ns &&
        !is_data_set(intent, status) && !lies_in(place->path, settings.originals) &&
        by_digest(name, settings.originals, place->path) && raw_lstat(name, &kept)) {
        bool stays_as_it_is = intent == REMOVE || intent == MOVE_FROM || intent == MOVE_TO;
        if (!stays_as_it_is || raw_link(place->path, name)) copy(place, true, name, name);
    }
    /* The log goes by a descriptor, whose number may have come to mean another file. */
    if (!raw_readlink(settings.log, name)) return;
    if (strcmp(strrchr(name, '/') ?: "", "/log") && !strstr(name, "/log (deleted)")) return;
    name[0] = intent, name[1] = status->st_mode ? '1' : '0';
    strcpy(name + 2, place->path);
    int log = raw_open(settings.log, O_WRONLY | O_APPEND, 0);
    if (log < 0) return;
    syscall(SYS_write, log, name, strlen(name) + 1);
    close(log);
}

/* Return the name to give the kernel. If there is none, return NULL with `errno` set. */
const char *route(int directory, const char *given, Intent intent, bool follows, Place *place) {
    int before = errno;
    place->is_copy = false;
    if (!given) return errno = EFAULT, NULL;
    if (!*given) return given;
    if (!has_overlay()) {
        if (*settings.log && intent != LOOK && intent != LIST &&
            resolve(directory, given, follows, place))
            log_change(intent, place);
        return errno = before, given;
    }
    if (!resolve(directory, given, follows, place)) return NULL;
    log_change(intent, place);
    if (place->is_exempt) place->is_copy = false;
    else if (!prepare_overlay(intent, place)) return NULL;
    return errno = before, place->actual;
}

/* Note that a call has removed or moved a file, so that the real one does not show in its place. */
int routed_away(int result, const Place *place) {
    char name[PATH_MAX];
    struct stat status;
    int before = errno;
    if (!result && place->is_copy && raw_lstat(place->actual, &status) &&
        !raw_lstat(place->path, &status) && !is_covered(place->path) &&
        join(name, settings.overlay, ".removed") && by_digest(name, name, place->path))
        raw_symlink(place->path, name);
    return errno = before, result;
}
