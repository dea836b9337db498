/* Puts the toolkit's `sitecustomize` back on the path of each Python that a wrapper starts.
 *
 * Many wrappers overwrite PYTHONPATH, and would otherwise train on one device.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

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
