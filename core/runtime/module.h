/* The operating system's loadable modules. They are sought in the folders of MOE_DRIVER_PATH and
 * then beside the library, never in the working directory. */
#ifndef MOE_CORE_RUNTIME_MODULE_H
#define MOE_CORE_RUNTIME_MODULE_H

#include <stdbool.h>

extern const char moe_module_suffix[];

/* Calls `visit` with the name of each file in those folders. */
void moe_module_list(void (*visit)(const char *file));

typedef struct moe_module {
    void *handle;
    const void *symbol;
    char failure[480]; /* written only if `symbol` is null */
} moe_module;

/* Loads the first file of this name, and looks up the symbol. False if there is no such file. */
bool moe_module_load(const char *file, const char *symbol, moe_module *module);

void moe_module_unload(const moe_module *module);

#endif
