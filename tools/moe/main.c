/* The `moe` program: describes, checks and times the devices of this machine. */
#include "commands.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char usage[] =
    "usage: moe info [--targets]\n"
    "       moe check [--backend B] [--tier T] [--fusion all|no-epilogue|nothing]\n"
    "                 [--filter TEXT,...] [--size small|normal|large] [--verbose] [--if-present]\n"
    "                 [--random COUNT] [--seed FIRST]\n"
    "       moe bench [--backend B] [--tier T] [--model NAME] [--tokens T]\n"
    "                 [--hidden H] [--intermediate I] [--experts E] [--top-k K]\n"
    "                 [--dtype bf16|fp32|fp16|fp64] [--op layer|experts|route|combine]\n"
    "                 [--weights mxfp4|fp8] [--forward] [--json] [--list]\n"
    "       moe --help | --version\n";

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

void parse_options(char **arguments, const option *options)
{
    for (; *arguments; arguments++) {
        const char *word = *arguments;
        const size_t length = strcspn(word, "=");
        const option *known = options;
        while (known->name &&
               (strlen(known->name) != length || strncmp(known->name, word, length) != 0))
            known++;
        if (!known->name || (known->flag && word[length]))
            usage_error("unknown option %s", word);
        if (known->flag)
            *known->flag = true;
        else
            *known->value = word[length] ? word + length + 1 : *++arguments;
        if (!*arguments)
            usage_error("%s needs a value", word);
    }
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

int main(int argc, char **argv)
{
    if (argc < 2) {
        fputs(usage, stderr);
        return EXIT_USAGE;
    }
    if (strcmp(argv[argc - 1], "--help") == 0 || strcmp(argv[argc - 1], "-h") == 0) {
        fputs(usage, stdout);
        return EXIT_SUCCESS;
    }
    if (strcmp(argv[1], "--version") == 0) {
        printf("moe %s\n", moe_version_get());
        return EXIT_SUCCESS;
    }
    static const char *const names[] = {"info", "check", "bench", NULL};
    static int (*const commands[])(char **) = {info_command, check_command, bench_command};
    return commands[parse_choice("the command", argv[1], names)](argv + 2);
}
