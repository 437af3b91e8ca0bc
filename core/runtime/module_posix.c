#define _GNU_SOURCE /* NOLINT: dladdr */
#include "core/runtime/module.h"

#include <dirent.h>
#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

const char moe_module_suffix[] = ".so"; /* on macOS too, as CMake names modules */

static char library_folder[PATH_MAX];

/* Runs at load time because the loader may hold a path relative to that moment's directory. */
__attribute__((constructor)) static void find_library_folder(void)
{
    Dl_info info;
    char *slash = NULL;
    if (dladdr(moe_module_suffix, &info) && info.dli_fname && strchr(info.dli_fname, '/') &&
        realpath(info.dli_fname, library_folder))
        slash = strrchr(library_folder, '/');
    *(slash ? slash : library_folder) = '\0';
}

/* Steps through the folders to search. `*rest` starts as driver_path() and ends as NULL. */
static bool next_folder(const char **rest, char folder[PATH_MAX])
{
    if (!*rest)
        return false;
    const char *start = *rest + strspn(*rest, ":");
    const size_t length = strcspn(start, ":");
    *rest = length ? start + length : NULL;
    if (length)
        (void)snprintf(folder, PATH_MAX, "%.*s", (int)length, start);
    else
        memcpy(folder, library_folder, PATH_MAX);
    return folder[0] != '\0';
}

static const char *driver_path(void)
{
    const char *path = getenv("MOE_DRIVER_PATH");
    return path ? path : "";
}

void moe_module_list(void (*visit)(const char *file))
{
    char folder[PATH_MAX];
    for (const char *rest = driver_path(); next_folder(&rest, folder);) {
        struct dirent **files = NULL;
        const int count = scandir(folder, &files, NULL, alphasort);
        for (int i = 0; i < count; i++) {
            visit(files[i]->d_name);
            free(files[i]);
        }
        free((void *)files);
    }
}

bool moe_module_load(const char *file, const char *symbol, moe_module *module)
{
    char folder[PATH_MAX];
    char path[PATH_MAX + NAME_MAX + 1];
    for (const char *rest = driver_path(); next_folder(&rest, folder);) {
        (void)snprintf(path, sizeof path, "%s/%s", folder, file);
        if (access(path, F_OK) != 0)
            continue;
        module->handle = dlopen(path, RTLD_NOW | RTLD_LOCAL);
        module->symbol = module->handle ? dlsym(module->handle, symbol) : NULL;
        if (!module->symbol)
            (void)snprintf(module->failure, sizeof module->failure, "%s", dlerror());
        return true;
    }
    return false;
}

void moe_module_unload(const moe_module *module)
{
    if (module->handle)
        dlclose(module->handle);
}
