/* The list of backends. A module stays loaded for the life of the process. */
#include "core/runtime/registry.h"

#include "core/runtime/error.h"
#include "core/runtime/module.h"
#include "core/runtime/structs.h"

#include <pthread.h>
#include <stdio.h>
#include <string.h>

enum { MOST_BACKENDS = 64 };

static const char module_prefix[] = "libmoe_";

static const char *const own_backends[] = {"cuda", "hip", "corex", "opencl", "cpu"};
enum { VENDORS = 3, OWN_BACKENDS = sizeof own_backends / sizeof *own_backends };

typedef struct backend {
    char name[MOE_NAME_BYTES];
    const moe_driver *driver; /* null until it is loaded or registered */
} backend;

/* Entries are only ever added, so an index keeps its meaning. */
static backend backends[MOST_BACKENDS];
static int32_t backend_count;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static bool is_valid_name(const char *name, size_t length)
{
    return length > 0 && length < MOE_NAME_BYTES &&
           strspn(name, "abcdefghijklmnopqrstuvwxyz0123456789_") >= length;
}

static backend *find_entry(const char *name)
{
    for (int32_t i = 0; i < backend_count; i++)
        if (strcmp(backends[i].name, name) == 0)
            return &backends[i];
    return NULL;
}

static backend *add_entry(const char *name)
{
    backend *entry = find_entry(name);
    if (!entry && backend_count < MOST_BACKENDS) {
        entry = &backends[backend_count++];
        (void)snprintf(entry->name, sizeof entry->name, "%s", name);
    }
    return entry;
}

static void lock_backends(void)
{
    pthread_mutex_lock(&lock);
    if (backend_count > 0)
        return;
    for (int32_t i = 0; i < OWN_BACKENDS; i++)
        add_entry(own_backends[i]);
    find_entry("cpu")->driver = &moe_driver_cpu_v1;
}

static void add_module(const char *file)
{
    const char *suffix = strrchr(file, '.');
    if (strncmp(file, module_prefix, strlen(module_prefix)) != 0 || !suffix ||
        strcmp(suffix, moe_module_suffix) != 0)
        return;
    const char *start = file + strlen(module_prefix);
    char name[MOE_NAME_BYTES] = {0};
    if (is_valid_name(start, (size_t)(suffix - start)))
        add_entry(memcpy(name, start, (size_t)(suffix - start)));
}

static bool has_required_slots(const moe_driver *d)
{
    return d->size >= offsetof(moe_driver, can_address) && d->name && d->count && d->describe &&
           d->open && d->close && d->allocate && d->free && d->upload && d->download &&
           d->synchronize && d->query && d->row_gemm && d->reduce_gemm;
}

static const moe_driver *load_module(const char *name, moe_message *why)
{
    char file[MOE_NAME_BYTES + 16], symbol[MOE_NAME_BYTES + 16];
    (void)snprintf(file, sizeof file, "%s%s%s", module_prefix, name, moe_module_suffix);
    (void)snprintf(symbol, sizeof symbol, "moe_driver_%s_v1", name);
    moe_module module = {.failure = "a required slot is empty"};
    if (!moe_module_load(file, symbol, &module)) {
        (void)snprintf(why->text, sizeof why->text,
                       "its driver is not built: no %s in MOE_DRIVER_PATH or beside the library",
                       file);
        return NULL;
    }
    if (module.symbol && has_required_slots(module.symbol))
        return module.symbol;
    (void)snprintf(why->text, sizeof why->text, "its driver did not load: %s", module.failure);
    moe_module_unload(&module);
    return NULL;
}

static void say_unknown(moe_message *why)
{
    size_t used = (size_t)snprintf(why->text, sizeof why->text, "unknown; the backends are");
    for (int32_t i = 0; i < backend_count && used < sizeof why->text; i++)
        used += (size_t)snprintf(why->text + used, sizeof why->text - used, "%s %s", i ? "," : "",
                                 backends[i].name);
}

bool moe_driver_find(const char *name, moe_driver *driver, moe_message *why)
{
    lock_backends();
    if (!find_entry(name))
        moe_module_list(add_module);
    backend *entry = find_entry(name);
    if (!entry)
        say_unknown(why);
    else if (!entry->driver)
        entry->driver = load_module(name, why);
    const moe_driver *found = entry ? entry->driver : NULL;
    pthread_mutex_unlock(&lock);

    memset(driver, 0, sizeof *driver);
    if (found)
        memcpy(driver, found, found->size < sizeof *driver ? found->size : sizeof *driver);
    return found != NULL;
}

moe_status moe_driver_register(const moe_driver *driver)
{
    if (!driver || !has_required_slots(driver))
        return moe_fail(MOE_ERROR_INVALID, "driver: missing, or a required slot is empty");
    if (!is_valid_name(driver->name, strlen(driver->name)))
        return moe_fail(MOE_ERROR_INVALID,
                        "driver.name: expected up to %zu of a-z, 0-9 and _, got \"%s\"",
                        MOE_NAME_BYTES - 1, driver->name);
    lock_backends();
    backend *entry = add_entry(driver->name);
    if (entry && !entry->driver)
        entry->driver = driver;
    const bool added = entry && entry->driver == driver;
    pthread_mutex_unlock(&lock);
    if (!added)
        return moe_fail(MOE_ERROR_INVALID, "driver.name: %s \"%s\"",
                        entry ? "another driver is already called" : "no room for", driver->name);
    return MOE_OK;
}

int32_t moe_backend_count(void)
{
    lock_backends();
    moe_module_list(add_module);
    const int32_t count = backend_count;
    pthread_mutex_unlock(&lock);
    return count;
}

const char *moe_backend_ranked(int32_t rank)
{
    if (rank < VENDORS)
        return own_backends[rank];
    const int32_t index = rank - VENDORS + OWN_BACKENDS, count = moe_backend_count();
    return index < count ? backends[index].name : index == count ? "opencl" : NULL;
}

moe_status moe_backend_describe(int32_t index, moe_backend_info *info)
{
    const int32_t count = moe_backend_count();
    if (index < 0 || index >= count)
        return moe_fail(MOE_ERROR_INVALID, "index: expected 0 to %d, got %d", count - 1, index);
    moe_backend_info own = {0};
    moe_driver driver;
    moe_message why = {{0}};
    int32_t devices = 0;
    memcpy(own.name, backends[index].name, sizeof own.name);
    if (moe_driver_find(own.name, &driver, &why) && driver.count(NULL, &devices, &why) == MOE_OK)
        own.devices = devices;
    else
        memcpy(own.reason, why.text, sizeof own.reason);
    return moe_struct_write("info", info, &own, sizeof own);
}
