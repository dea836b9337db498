/* What a wrapper's Python needs before its interpreter starts, and after that has ended. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

/* Many wrappers overwrite PYTHONPATH, which would hide the toolkit's `sitecustomize`. */
__attribute__((constructor)) static void lead_python_path(void) {
    const char *own = getenv("DIN_PARALLEL_STARTUP"), *given = getenv("PYTHONPATH");
    char *path;
    if (!own || !dlsym(RTLD_DEFAULT, "Py_Initialize")) return;
    if (!given) given = "";
    size_t first = strcspn(given, ":");
    if (first == strlen(own) && !strncmp(given, own, first)) return;
    if (asprintf(&path, "%s%s%s", own, *given ? ":" : "", given) < 0) return;
    setenv("PYTHONPATH", path, 1);
    free(path);
}

static int runner;
static pid_t trainer;

static void tell_status(int status, void *_) {
    char line[32];
    int length = snprintf(line, sizeof line, "[\"exited\", %d]\n", status & 0xFF);
    if (getpid() == trainer) send(runner, line, length, MSG_NOSIGNAL);
}

/* Python's own exit handlers cannot learn the status that `sys.exit` was given. */
__attribute__((visibility("default"))) void din_parallel_tell_status_to(int line) {
    runner = dup(line), trainer = getpid();
    on_exit(tell_status, NULL);
}
