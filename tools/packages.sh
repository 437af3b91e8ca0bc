# Sourced by tools/demo, tools/test and .ci/run: finds the Debian or Ubuntu packages that are
# missing, and installs them if `install` is set.

missing=()

# want PACKAGE COMMAND...: the package is missing if the command fails.
want() {
    "${@:2}" >/dev/null 2>&1 || missing+=("$1")
}

has_header() {
    echo "#include <$1>" | "${CC:-cc}" -E -
}

# Installs or names the packages found missing so far. Fails if any is still missing.
provide() {
    local packages=("${missing[@]}") root=()
    missing=()
    ((${#packages[@]})) || return 0
    if [[ -z ${install:-} ]] || ! command -v apt-get >/dev/null; then
        echo "Missing $1: ${packages[*]} (on Debian or Ubuntu, --install adds them)" >&2
        return 1
    fi
    ((EUID == 0)) || root=(sudo)
    "${root[@]}" apt-get update -qq || exit
    "${root[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get install -qq -y --no-install-recommends "${packages[@]}" || exit
}

provide_compiler() {
    want gcc "${CC:-cc}" --version
    want libc6-dev has_header stdio.h
    want cmake cmake --version
    command -v ninja >/dev/null || want make make --version
    provide "for the build"
}

# build FOLDER CMAKE_OPTION...
build() {
    [[ -e $1/CMakeCache.txt ]] || ! command -v ninja >/dev/null || set -- "$@" -G Ninja
    cmake -S . --log-level=NOTICE -B "$@"
    cmake --build "$1" --parallel "$(getconf _NPROCESSORS_ONLN)"
}

# The packages of tools/requirements.txt that the interpreter $python lacks.
lacking_python_packages() {
    "$python" -c '
import importlib.metadata, re
have = {(d.name or "").lower().replace("_", "-") for d in importlib.metadata.distributions()}
print(*sorted(set(re.findall(r"^[a-z][a-z-]*", open("tools/requirements.txt").read(), re.M)) - have))
' 2>/dev/null || echo python3
}

# conda-forge's PyTorch for the CPU is a small fraction of PyPI's, which brings CUDA's libraries.
make_venv() {
    if command -v micromamba >/dev/null && ! nvidia-smi >/dev/null 2>&1; then
        micromamba create -q -y -p "$PWD/.venv" -c conda-forge python=3.12 pip pytorch-cpu
    else
        want python3-venv python3 -c 'import ensurepip'
        want python3-dev python3-config --includes
        provide "for Python" && python3 -m venv .venv
    fi
}

# Sets `python` to an interpreter with the tests' packages, or names those that it lacks and fails.
find_python() {
    local own=$PWD/.venv/bin/python lacking
    python=$(command -v "${PYTHON:-$own}" || command -v "${PYTHON:-python3}" || echo false)
    lacking=$(lacking_python_packages)
    [[ $lacking ]] || return 0
    if [[ -z ${install:-} ]]; then
        echo "Missing for the Python tests, which will be skipped: $lacking (--install adds them)" >&2
        return 1
    fi
    python=$own
    [[ -x $own ]] || make_venv || exit
    "$python" -m pip install -q -r tools/requirements.txt || exit
}
