/* The one CPU device: which tiers this processor can run, and its memory. */
#include "backends/cpu/device.h"

#include "backends/cpu/pages.h"
#include "backends/cpu/system.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef MOE_CPU_AVX2
#include <cpuid.h>

static int has_avx2(void)
{
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
           __get_cpuid(1, &eax, &ebx, &ecx, &edx) && ecx & bit_F16C;
}
#endif

#ifdef MOE_CPU_AVX512
static int has_avx512(void)
{
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}
#endif

#ifdef MOE_CPU_AVX512_BF16
static int has_avx512_bf16(void)
{
    return has_avx512() && __builtin_cpu_supports("avx512bf16");
}
#endif

#ifdef MOE_CPU_AMX
#include <sys/syscall.h>
#include <unistd.h>

/* Linux saves the tile registers only for a process that has asked it to. */
static int has_amx(void)
{
    enum { AMX_BF16 = 1 << 22, AMX_TILE = 1 << 24, REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    return has_avx512_bf16() && __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && edx & AMX_BF16 &&
           edx & AMX_TILE && syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
}
#endif

#ifdef MOE_CPU_INT8_AVX512_VNNI
static int has_avx512_vnni(void)
{
    return has_avx512() && __builtin_cpu_supports("avx512vnni");
}
#endif

#ifdef MOE_CPU_INT8_AMX
static int has_amx_int8(void)
{
    enum { AMX_INT8 = 1 << 25 };
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    return has_amx() && has_avx512_vnni() && __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) &&
           edx & AMX_INT8;
}
#endif

#ifdef MOE_CPU_INT8_AVX_VNNI
static int has_avx_vnni(void)
{
    enum { AVX_VNNI = 1 << 4 };
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    return has_avx2() && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax & AVX_VNNI;
}
#endif

#ifdef MOE_CPU_INT8_NEON_DOT
#ifdef __linux__
#include <sys/auxv.h>
#endif

static int has_neon_dot(void)
{
#if defined(__linux__)
    return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#elif defined(__APPLE__)
    return 1;
#else
    return 0;
#endif
}
#endif

static int always(void)
{
    return 1;
}

static const struct tier {
    const char *name;
    int (*usable)(void);
    const cpu_kernels *kernels;
} tiers[] = {
#ifdef MOE_CPU_AMX
    {"amx", has_amx, &moe_cpu_amx},
#endif
#ifdef MOE_CPU_AVX512_BF16
    {"avx512_bf16", has_avx512_bf16, &moe_cpu_avx512_bf16},
#endif
#ifdef MOE_CPU_AVX512
    {"avx512", has_avx512, &moe_cpu_avx512},
#endif
#ifdef MOE_CPU_AVX2
    {"avx2", has_avx2, &moe_cpu_avx2},
#endif
#ifdef MOE_CPU_NEON
    {"neon", always, &moe_cpu_neon},
#endif
    {"portable", always, &moe_cpu_portable},
};

static const struct tier *const tiers_end = tiers + sizeof tiers / sizeof *tiers;

/* The kernels for MOE_ALLOW_INT8, best first, each under the name of the tier that it is part of.
 */
static const struct tier int8_kernels[] = {
#ifdef MOE_CPU_INT8_AMX
    {"amx", has_amx_int8, &moe_cpu_int8_amx},
#endif
#ifdef MOE_CPU_INT8_AVX512_VNNI
    {"avx512", has_avx512_vnni, &moe_cpu_int8_avx512_vnni},
#endif
#ifdef MOE_CPU_INT8_AVX_VNNI
    {"avx2", has_avx_vnni, &moe_cpu_int8_avx_vnni},
#endif
#ifdef MOE_CPU_INT8_AVX2
    {"avx2", has_avx2, &moe_cpu_int8_avx2},
#endif
#ifdef MOE_CPU_INT8_NEON_DOT
    {"neon", has_neon_dot, &moe_cpu_int8_neon_dot},
#endif
    {NULL, NULL, NULL}};

static const cpu_kernels *best_int8_kernels(const struct tier *tier)
{
    for (; tier < tiers_end; tier++)
        for (const struct tier *entry = int8_kernels; entry->name; entry++)
            if (strcmp(entry->name, tier->name) == 0 && entry->usable())
                return entry->kernels;
    return NULL;
}

moe_status moe_cpu_count(void *native_context, int32_t *devices, moe_message *why)
{
    (void)native_context, (void)why;
    *devices = 1;
    return MOE_OK;
}

moe_status moe_cpu_describe(void *native_context, int32_t index, moe_device_info *info,
                            moe_message *why)
{
    (void)native_context, (void)index, (void)why;
    info->memory_bytes = moe_cpu_memory_bytes();
    info->dtypes = moe_cpu_portable.storage | moe_cpu_portable_f64.storage;
    info->is_gpu = 0;
    info->compute_units = moe_cpu_threads(NULL);
    info->warp_width = 0;
    (void)snprintf(info->name, sizeof info->name, "CPU");
    moe_cpu_read_name(info->name, sizeof info->name);
    size_t used = 0;
    for (const struct tier *tier = tiers; tier < tiers_end; tier++)
        if (tier->usable())
            used += (size_t)snprintf(info->tiers + used, sizeof info->tiers - used, "%s%s",
                                     used ? "," : "", tier->name);
    return MOE_OK;
}

moe_status moe_cpu_open(const moe_open_args *args, void **device, moe_message *why)
{
    const struct tier *tier = tiers;
    while (args->tier && tier < tiers_end && strcmp(tier->name, args->tier) != 0)
        tier++;
    if (tier == tiers_end) {
        (void)snprintf(why->text, sizeof why->text, "the CPU has no tier \"%s\"", args->tier);
        return MOE_ERROR_INVALID;
    }
    cpu_device *cpu = calloc(1, sizeof *cpu);
    if (!cpu) {
        (void)snprintf(why->text, sizeof why->text, "no memory for the device");
        return MOE_ERROR_MEMORY;
    }
    cpu->kernels[0] = best_int8_kernels(tier);
    const cpu_kernels **next = cpu->kernels + (cpu->kernels[0] != NULL);
    for (; tier < tiers_end; tier++)
        if (tier->usable())
            *next++ = tier->kernels;
    next[0] = &moe_cpu_portable_f64;
    next[1] = &moe_cpu_bookkeeping;
    moe_cpu_threads_open(&cpu->threads);
    *device = cpu;
    return MOE_OK;
}

void moe_cpu_close(void *device)
{
    moe_cpu_threads_close(&((cpu_device *)device)->threads);
    moe_cpu_free_buffers(&((cpu_device *)device)->buffers);
    free(device);
}

moe_status moe_cpu_allocate(void *device, int64_t bytes, void **memory, moe_message *why)
{
    (void)device;
    *memory = moe_cpu_allocate_pages(bytes);
    if (*memory)
        return MOE_OK;
    (void)snprintf(why->text, sizeof why->text, "no memory for %lld bytes", (long long)bytes);
    return MOE_ERROR_MEMORY;
}

void moe_cpu_free(void *device, void *memory)
{
    (void)device;
    moe_cpu_free_pages(memory);
}

moe_status moe_cpu_upload(moe_launch *launch, void *memory, int64_t offset, const void *host,
                          int64_t bytes)
{
    (void)launch;
    memcpy((char *)memory + offset, host, (size_t)bytes);
    return MOE_OK;
}

moe_status moe_cpu_download(moe_launch *launch, void *host, void *memory, int64_t offset,
                            int64_t bytes)
{
    (void)launch;
    memcpy(host, (const char *)memory + offset, (size_t)bytes);
    return MOE_OK;
}

moe_status moe_cpu_synchronize(moe_launch *launch)
{
    (void)launch;
    return MOE_OK;
}
