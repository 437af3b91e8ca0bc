/* The environment variables that choose a device. Case and spaces do not matter in them. */
#ifndef MOE_CORE_RUNTIME_SETTINGS_H
#define MOE_CORE_RUNTIME_SETTINGS_H

#include <moe/device.h>

#include <stdbool.h>

enum { MOE_SETTING_BYTES = 256 };

/* Each is empty if its variable is not set. */
typedef struct moe_settings {
    char backend[MOE_SETTING_BYTES];
    char tiers[MOE_SETTING_BYTES]; /* comma-separated */
    bool log;
    int64_t multiprocessors;
} moe_settings;

/* Fails if MOE_KERNELS names a tier that no backend has, or if MOE_MULTIPROCESSORS is no count. */
moe_status moe_settings_read(moe_settings *settings);

/* Where in the comma-separated `tiers` is the first that the comma-separated `wanted` names? -1 if
 * there is none. */
int moe_tier_find(const char *tiers, const char *wanted);

#endif
