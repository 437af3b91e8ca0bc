/* Paths are in UTF-16 throughout, as a folder's name need not be in the system's code page. */
#include "core/runtime/module.h"

#include <stdio.h>
#include <wchar.h>
#include <windows.h>

enum { PATH_LENGTH = 4096 };

const char moe_module_suffix[] = ".dll";

static bool find_library_folder(wchar_t folder[PATH_LENGTH])
{
    HMODULE library;
    if (!GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS |
                                GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT,
                            (const void *)moe_module_suffix, &library))
        return false;
    const DWORD length = GetModuleFileNameW(library, folder, PATH_LENGTH);
    wchar_t *slash = length > 0 && length < PATH_LENGTH ? wcsrchr(folder, L'\\') : NULL;
    if (slash)
        *slash = L'\0';
    return slash != NULL;
}

/* Steps through the full paths that `file` would have in the folders to search. `*rest` starts as
 * driver_path() and ends as NULL. */
static bool next_path(const wchar_t **rest, const char *file, wchar_t path[PATH_LENGTH])
{
    while (*rest) {
        wchar_t folder[PATH_LENGTH + MAX_PATH] = L"";
        const wchar_t *start = *rest + wcsspn(*rest, L";");
        const size_t length = wcscspn(start, L";");
        *rest = length ? start + length : NULL;
        if (length ? length >= PATH_LENGTH : !find_library_folder(folder))
            continue;
        wmemcpy(folder, start, length);
        wcscat(folder, L"\\");
        MultiByteToWideChar(CP_UTF8, 0, file, -1, folder + wcslen(folder), MAX_PATH - 1);
        const DWORD full = GetFullPathNameW(folder, PATH_LENGTH, path, NULL);
        if (full > 0 && full < PATH_LENGTH)
            return true;
    }
    return false;
}

static const wchar_t *driver_path(void)
{
    const wchar_t *path = _wgetenv(L"MOE_DRIVER_PATH");
    return path ? path : L"";
}

void moe_module_list(void (*visit)(const char *file))
{
    wchar_t pattern[PATH_LENGTH];
    for (const wchar_t *rest = driver_path(); next_path(&rest, "*", pattern);) {
        WIN32_FIND_DATAW found;
        HANDLE search = FindFirstFileW(pattern, &found);
        if (search == INVALID_HANDLE_VALUE)
            continue;
        do {
            char file[MAX_PATH];
            if (WideCharToMultiByte(CP_UTF8, 0, found.cFileName, -1, file, sizeof file, NULL, NULL))
                visit(file);
        } while (FindNextFileW(search, &found));
        FindClose(search);
    }
}

static void explain(DWORD error, const char *file, const char *symbol, moe_module *module)
{
    (void)snprintf(module->failure, sizeof module->failure, "%s%s%s (Windows error %lu)", file,
                   module->handle                  ? " does not export "
                   : error == ERROR_MOD_NOT_FOUND  ? " needs a DLL that is not in PATH"
                   : error == ERROR_BAD_EXE_FORMAT ? " is no DLL for this processor"
                                                   : "",
                   module->handle ? symbol : "", error);
}

bool moe_module_load(const char *file, const char *symbol, moe_module *module)
{
    wchar_t path[PATH_LENGTH];
    for (const wchar_t *rest = driver_path(); next_path(&rest, file, path);) {
        if (GetFileAttributesW(path) == INVALID_FILE_ATTRIBUTES)
            continue;
        DWORD mode = 0; /* a driver that cannot load must not open a dialogue */
        SetThreadErrorMode(SEM_FAILCRITICALERRORS, &mode);
        module->handle = LoadLibraryExW(path, NULL, LOAD_WITH_ALTERED_SEARCH_PATH);
        module->symbol = module->handle ? (void *)GetProcAddress(module->handle, symbol) : NULL;
        if (!module->symbol)
            explain(GetLastError(), file, symbol, module);
        SetThreadErrorMode(mode, NULL);
        return true;
    }
    return false;
}

void moe_module_unload(const moe_module *module)
{
    if (module->handle)
        FreeLibrary(module->handle);
}
