#include "backends/cpu/system.h"

#include <stdio.h>
#include <string.h>

#if defined(_WIN32)
#include <windows.h>

int64_t moe_cpu_memory_bytes(void)
{
    MEMORYSTATUSEX memory = {.dwLength = sizeof memory};
    return GlobalMemoryStatusEx(&memory) ? (int64_t)memory.ullTotalPhys : 0;
}

void moe_cpu_read_name(char *name, size_t size)
{
    char text[256];
    DWORD bytes = sizeof text;
    if (RegGetValueA(HKEY_LOCAL_MACHINE, "HARDWARE\\DESCRIPTION\\System\\CentralProcessor\\0",
                     "ProcessorNameString", RRF_RT_REG_SZ, NULL, text, &bytes) == ERROR_SUCCESS)
        (void)snprintf(name, size, "%s", text);
}

#elif defined(__APPLE__)
#include <sys/sysctl.h>

int64_t moe_cpu_memory_bytes(void)
{
    int64_t memory = 0;
    size_t bytes = sizeof memory;
    return sysctlbyname("hw.memsize", &memory, &bytes, NULL, 0) == 0 ? memory : 0;
}

void moe_cpu_read_name(char *name, size_t size)
{
    char text[256];
    size_t bytes = sizeof text;
    if (sysctlbyname("machdep.cpu.brand_string", text, &bytes, NULL, 0) == 0)
        (void)snprintf(name, size, "%.*s", (int)bytes, text);
}

#else
#include <unistd.h>

int64_t moe_cpu_memory_bytes(void)
{
    return (int64_t)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
}

void moe_cpu_read_name(char *name, size_t size)
{
    FILE *file = fopen("/proc/cpuinfo", "re");
    if (!file)
        return;
    for (char line[256]; fgets(line, sizeof line, file);) {
        const char *value = strstr(line, ": ");
        if (value && strncmp(line, "model name", strlen("model name")) == 0) {
            (void)snprintf(name, size, "%.*s", (int)strcspn(value + 2, "\n"), value + 2);
            break;
        }
    }
    (void)fclose(file);
}
#endif
