#include "core/runtime/settings.h"

#include "core/runtime/error.h"
#include "core/runtime/registry.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* One setting serves every machine, so a tier is known whether or not this one can run it. */
static const char own_tiers[] =
    "amx,avx512_bf16,avx512,avx2,neon,sm90,cutlass,sm80,mfma,wmma,portable";

/* In lower case, whatever the locale, and without spaces. */
static void read_variable(const char *name, char text[MOE_SETTING_BYTES])
{
    size_t length = 0;
    for (const char *c = getenv(name); c && *c && length + 1 < MOE_SETTING_BYTES; c++)
        if (!strchr(" \t\r\n", *c))
            text[length++] = (char)(*c >= 'A' && *c <= 'Z' ? *c - 'A' + 'a' : *c);
    text[length] = '\0';
}

int moe_tier_find(const char *tiers, const char *wanted)
{
    for (const char *tier = tiers; *tier; tier += strspn(tier, ",")) {
        const size_t length = strcspn(tier, ",");
        for (const char *name = wanted; *name; name += strspn(name, ",")) {
            if (strcspn(name, ",") == length && strncmp(name, tier, length) == 0)
                return (int)(tier - tiers);
            name += strcspn(name, ",");
        }
        tier += length;
    }
    return -1;
}

/* For another project's driver, whose tiers only it knows. */
static bool some_device_has(const char *tier)
{
    for (int32_t b = 0; b < moe_backend_count(); b++) {
        moe_backend_info backend = {.size = sizeof backend};
        moe_driver driver;
        moe_message why;
        if (moe_backend_describe(b, &backend) != MOE_OK ||
            !moe_driver_find(backend.name, &driver, &why))
            continue;
        for (int32_t index = 0; index < backend.devices; index++) {
            moe_device_info info = {.size = sizeof info};
            if (driver.describe(NULL, index, &info, &why) == MOE_OK &&
                moe_tier_find(info.tiers, tier) >= 0)
                return true;
        }
    }
    return false;
}

moe_status moe_settings_read(moe_settings *settings)
{
    char word[MOE_SETTING_BYTES];
    read_variable("MOE_LOG", word);
    settings->log = *word && moe_tier_find("0,off,no,false", word) < 0;
    read_variable("MOE_MULTIPROCESSORS", word);
    if (word[strspn(word, "0123456789")])
        return moe_fail(MOE_ERROR_INVALID, "MOE_MULTIPROCESSORS: expected 0 or more, got \"%.64s\"",
                        word);
    settings->multiprocessors = strtoll(word, NULL, 10);
    read_variable("MOE_BACKEND", settings->backend);
    read_variable("MOE_KERNELS", settings->tiers);
    for (const char *rest = settings->tiers; *(rest += strspn(rest, ",")); rest += strlen(word)) {
        (void)snprintf(word, sizeof word, "%.*s", (int)strcspn(rest, ","), rest);
        if (moe_tier_find(own_tiers, word) < 0 && !some_device_has(word))
            return moe_fail(MOE_ERROR_INVALID, "MOE_KERNELS: there is no tier \"%.64s\"; try %s",
                            word, own_tiers);
    }
    return MOE_OK;
}
