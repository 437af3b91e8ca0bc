/* The `moe` program's commands, and the command line that they share. */
#ifndef MOE_TOOLS_COMMANDS_H
#define MOE_TOOLS_COMMANDS_H

#include <moe/moe.h>
#include <stdbool.h>

enum { EXIT_USAGE = 2, EXIT_SKIPPED = 77 };

/* Each takes the arguments after its name, ending with a null. */
int info_command(char **arguments);
int check_command(char **arguments);
int bench_command(char **arguments);

/* From the start on, all output goes to the file, after the versions and the devices. The user sees
 * only the sections' titles. */
bool record_start(const char *path);
void record_section(const char *title, const char *subject);
void record_end(const char *path, bool passed);

/* As the CPU driver reports it. */
int64_t host_memory_bytes(void);

/* `--name value` or `--name=value`, or a bare `--name` if it has a flag. */
typedef struct option {
    const char *usage; /* its name, and after a space what stands for its value */
    const char *help;
    const char **value;
    bool *flag;
} option;

#define DEVICE_OPTIONS(backend, tier)                                                              \
    {"--backend NAME", "a device such as cpu or cuda:1; default: MOE_BACKEND, else the best",      \
     backend},                                                                                     \
    {                                                                                              \
        "--tier NAME", "the best kernel tier to use; default: MOE_KERNELS, else the best", tier    \
    }

/* These end the program with a message on bad usage. Lists end with a null name. This one returns
 * false if it was asked for help, and has printed `about` and the options. */
bool parse_options(char **arguments, const char *about, const option *options);
int parse_choice(const char *name, const char *value, const char *const *choices);
int64_t parse_count(const char *name, const char *value, int64_t otherwise);
_Noreturn void usage_error(const char *format, ...) __attribute__((format(printf, 1, 2)));

#endif
