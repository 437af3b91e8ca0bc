/* The `moe` program: describes, checks and times the devices of this machine. */
#include "commands.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char usage[] = "usage: moe info|check|bench [option...]\n"
                            "       moe [COMMAND] --help\n"
                            "       moe --version\n";

void usage_error(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fputs("moe: ", stderr);
    vfprintf(stderr, format, arguments);
    fputs("\nTry moe --help.\n", stderr);
    va_end(arguments);
    exit(EXIT_USAGE);
}

static bool is_help(const char *word)
{
    return strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0;
}

bool parse_options(char **arguments, const char *about, const option *options)
{
    for (; *arguments; arguments++) {
        const char *word = *arguments;
        const size_t length = strcspn(word, "=");
        const option *known = options;
        if (is_help(word)) {
            printf("%s\n", about);
            for (; known->usage; known++)
                printf("  %-18s %s\n", known->usage, known->help);
            return false;
        }
        while (known->usage &&
               (strcspn(known->usage, " ") != length || strncmp(known->usage, word, length) != 0))
            known++;
        if (!known->usage || (known->flag && word[length]))
            usage_error("unknown option %s", word);
        if (known->flag)
            *known->flag = true;
        else
            *known->value = word[length] ? word + length + 1 : *++arguments;
        if (!*arguments)
            usage_error("%s needs a value", word);
    }
    return true;
}

int parse_choice(const char *name, const char *value, const char *const *choices)
{
    char list[512] = "";
    for (int i = 0; choices[i]; i++) {
        if (strcmp(value, choices[i]) == 0)
            return i;
        const size_t used = strlen(list);
        snprintf(list + used, sizeof list - used, "%s%s", i ? ", " : "", choices[i]);
    }
    usage_error("%s is %s, but must be one of %s", name, value, list);
}

int64_t parse_count(const char *name, const char *value, int64_t otherwise)
{
    if (!value)
        return otherwise;
    char *end;
    const long long count = strtoll(value, &end, 10);
    if (*end || count < 1 || count > INT32_MAX)
        usage_error("%s is %s, but must be a whole number from 1 to %d", name, value, INT32_MAX);
    return count;
}

static int run_command(char **arguments)
{
    static const char *const names[] = {"info", "check", "bench", NULL};
    static int (*const commands[])(char **) = {info_command, check_command, bench_command};
    if (!*arguments) {
        fputs(usage, stderr);
        return EXIT_USAGE;
    }
    if (is_help(*arguments)) {
        fputs(usage, stdout);
        for (int i = 0; names[i]; i++) {
            putchar('\n');
            commands[i](arguments);
        }
        return EXIT_SUCCESS;
    }
    if (strcmp(*arguments, "--version") == 0) {
        printf("moe %s\n", moe_version_get());
        return EXIT_SUCCESS;
    }
    return commands[parse_choice("the command", *arguments, names)](arguments + 1);
}

int main(int argc, char **argv)
{
    const int status = run_command(argv + (argc > 0));
    if (fflush(stdout) == 0 && !ferror(stdout))
        return status;
    perror("moe: cannot write the output");
    return EXIT_FAILURE;
}
