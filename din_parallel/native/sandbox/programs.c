/* Keeps the programs that a process starts inside its overlay, whatever environment they get. */
#include "sandbox.h"

#include <spawn.h>

#define MOST_INHERITED 8

typedef char *const *Words;

static char inherited[MOST_INHERITED + 1][PATH_MAX];

static bool is_inherited(const char *variable) {
    return starts_with(variable, "LD_PRELOAD=") || starts_with(variable, "DIN_PARALLEL_OVERLAY") ||
           starts_with(variable, "DIN_PARALLEL_WATCH_");
}

void note_environment(void) {
    size_t count = 0;
    for (Words variable = environ; variable && *variable && count < MOST_INHERITED; variable++)
        if (is_inherited(*variable) && join(inherited[count], *variable, "")) count++;
    *inherited[count] = 0;
}

static size_t room_for(Words given) {
    size_t count = 0;
    while (given && given[count]) count++;
    return count + MOST_INHERITED + 1;
}

static Words with_inherited(Words given, char **out) {
    size_t count = 0;
    if (!has_overlay()) return given;
    for (; *inherited[count]; count++) out[count] = inherited[count];
    for (; given && *given; given++)
        if (!is_inherited(*given)) out[count++] = *given;
    out[count] = NULL;
    return out;
}

EXPORTED int execve(Path path, Words words, Words given) {
    Place place;
    char *variables[room_for(given)];
    if (!(path = route(AT_FDCWD, path, LOOK, false, &place))) return -1;
    return NEXT(execve)(path, words, with_inherited(given, variables));
}

EXPORTED int execv(Path path, Words words) { return execve(path, words, environ); }

EXPORTED int execvp(Path name, Words words) {
    Place place;
    char *variables[room_for(environ)];
    if (strchr(name, '/') && !(name = route(AT_FDCWD, name, LOOK, false, &place))) return -1;
    return execvpe(name, words, with_inherited(environ, variables));
}

EXPORTED int posix_spawn(pid_t *child, Path path, const posix_spawn_file_actions_t *actions,
                         const posix_spawnattr_t *options, Words words, Words given) {
    Place place;
    char *variables[room_for(given)];
    if (!(path = route(AT_FDCWD, path, LOOK, false, &place))) return errno;
    given = with_inherited(given, variables);
    return NEXT(posix_spawn)(child, path, actions, options, words, given);
}
