/* The file of `moe check --report`. It takes the place of stdout and stderr, so it also gets what a
 * vendor's runtime prints, and it is unbuffered, so a crash leaves all that came before. */
#include "commands.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#ifdef _WIN32
#define setenv(name, value, replaces) _putenv_s(name, value)
#else
#include <sys/utsname.h>
#endif

static FILE *console;

static void print_first_line(const char *path)
{
    char line[256];
    FILE *file = fopen(path, "r");
    if (!file)
        return;
    if (fgets(line, sizeof line, file))
        printf("%s: %.*s\n", path, (int)strcspn(line, "\n"), line);
    fclose(file);
}

static void print_versions(void)
{
    static const char *const settings[] = {"MOE_BACKEND",
                                           "MOE_KERNELS",
                                           "MOE_MULTIPROCESSORS",
                                           "OMP_NUM_THREADS",
                                           "HSA_OVERRIDE_GFX_VERSION",
                                           NULL};
    printf("libmoe %s, built with %s\n", moe_version_get(), MOE_TOOLCHAINS);
#ifdef _WIN32
    printf("system: Windows\n");
#else
    struct utsname system;
    if (uname(&system) >= 0)
        printf("system: %s %s %s\n", system.sysname, system.release, system.machine);
#endif
    print_first_line("/proc/driver/nvidia/version");
    print_first_line("/sys/module/amdgpu/version");
    print_first_line("/opt/rocm/.info/version");
    for (const char *const *name = settings; *name; name++)
        if (getenv(*name))
            printf("%s=%s\n", *name, getenv(*name));
}

bool record_start(const char *path)
{
    FILE *file = fopen(path, "w");
    if (file)
        console = fdopen(dup(STDERR_FILENO), "w");
    if (!console || dup2(fileno(file), STDOUT_FILENO) < 0 ||
        dup2(fileno(file), STDERR_FILENO) < 0) {
        fprintf(stderr, "moe: cannot write %s: %s\n", path, strerror(errno));
        return false;
    }
    fclose(file);
    setvbuf(stdout, NULL, _IONBF, 0);
    record_section("versions", "");
    print_versions();

    /* With the log, a driver says which tiers failed its checks. Later it would list every kernel.
     */
    record_section("devices", "");
    setenv("MOE_LOG", "1", 1);
    info_command((char *[]){NULL});
    setenv("MOE_LOG", "0", 1);
    return true;
}

void record_section(const char *title, const char *subject)
{
    printf("\n==== %s%s\n", title, subject);
    fprintf(console, "%s%s\n", title, subject);
    fflush(console);
}

void record_end(const char *path, bool passed)
{
    record_section(passed ? "everything passed" : "something failed", "");
    if (!ferror(stdout))
        fprintf(console, "The report is in %s.\n", path);
    fflush(console);
    dup2(fileno(console), STDERR_FILENO);
    fclose(console);
}
