#!/usr/bin/env bash
# Builds programs and a driver against libmoe from outside the checkout, as its users do.
#
# usage: check.sh package BUILD LIBDIR    installs BUILD, moves the tree, and builds against that
#        check.sh port BUILD LIBDIR       the same, for a port of the GPU kernels
#        check.sh subdirectory            builds libmoe inside another project
set -euo pipefail
source=$(cd "$(dirname "$0")/../.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
unset MOE_DRIVER_PATH LD_LIBRARY_PATH
export MOE_BACKEND=cpu
layer='= 2.261, d_x.* = 0.465'

# expect PATTERN COMMAND...
expect() {
    local output
    output=$("${@:2}")
    grep -q -- "$1" <<<"$output" || { echo "FAIL: $2 printed \"$output\", not $1" && exit 1; }
    echo "ok: ${2#"$work"/}"
}

# consume FOLDER PATTERN CMAKE_OPTION...
consume() {
    cp -r "$source/tests/install/$1" "$work"
    cp "$source/docs/examples/layer.c" "$work/$1"
    cmake --log-level=NOTICE -S "$work/$1" -B "$work/$1/build" "${@:3}"
    cmake --build "$work/$1/build"
    expect "$2" "$work/$1/build/consumer"
}

if [[ $1 == subdirectory ]]; then
    consume subdirectory "$layer" "-DLIBMOE=$source" -DMOE_{CUDA,HIP,COREX,OPENCL}=OFF
    exit
fi

build=$2 prefix=$work/moved lib=$work/moved/$3
cmake --install "$build" --prefix "$work/installed"
mv "$work/installed" "$prefix"
if grep -rIl -e "$source" -e "$build" -e "$work" "$prefix"; then
    echo "FAIL: these installed files hold an absolute path" && exit 1
fi

if [[ $1 == port ]]; then
    cp -r "$source/tests/install/port" "$work"
    mkdir -p "$work/port/tests/emulator"
    cp "$source"/tests/emulator/{fibre,machine}.* "$work/port/tests/emulator"
    cp "$source/tests/emulator/port.h" "$work/port"
    cmake --log-level=NOTICE -S "$work/port" -B "$work/port/build" "-DCMAKE_PREFIX_PATH=$prefix"
    cmake --build "$work/port/build" --parallel "$(getconf _NPROCESSORS_ONLN)"
    if [[ $(env -u MOE_BACKEND "$prefix/bin/moe" info) =~ default:\ (cpu|opencl) ]]; then
        cp "$work/port/build/libmoe_acme.so" "$lib"
        expect 'default: acme:0' env -u MOE_BACKEND "$prefix/bin/moe" info
    fi
    MOE_DRIVER_PATH=$work/port/build "$prefix/bin/moe" check --backend acme --size small \
        --filter route/,plan/,combine/,experts/swiglu,quantised/mxfp4-decode
    # The port that docs/porting.md starts from needs nothing that is not installed.
    if command -v nvcc >/dev/null; then
        nvcc -std=c++17 "-I$prefix"/{include,share/moe,share/moe/backends/corex} -o /dev/null \
            -ptx "$prefix/share/moe/backends/gpu/rows/gather.cu"
    fi
    exit
fi

expect 'Library soname: \[libmoe.so.0\]' readelf -d "$lib/libmoe.so"
expect "=> $prefix/.*libmoe.so" ldd "$prefix/bin/moe"
if ldd "$lib/libmoe.so" | grep -E 'lib(cud|nccl|mpi|amdhip|OpenCL|stdc)'; then
    echo "FAIL: libmoe.so must load without these" && exit 1
fi
info=$("$prefix/bin/moe" info)
for driver in "$build"/lib/libmoe_*.so; do
    if [[ -e $driver ]] && grep "no $(basename "$driver")" <<<"$info"; then
        echo "FAIL: a driver that was built is not found" && exit 1
    fi
done

consume c "$layer" "-DCMAKE_PREFIX_PATH=$prefix"
consume cpp 'experts 1 and 3' "-DCMAKE_PREFIX_PATH=$prefix"

cp -r "$source/docs/examples/driver" "$work"
cmake --log-level=NOTICE -S "$work/driver" -B "$work/driver/build" -DCMAKE_BUILD_TYPE=Release \
    "-DCMAKE_PREFIX_PATH=$prefix"
cmake --build "$work/driver/build"
MOE_DRIVER_PATH=$work/driver/build "$prefix/bin/moe" check --backend tiny --size small

export PKG_CONFIG_PATH=$lib/pkgconfig
cd "$work/c"
read -ra flags < <(pkg-config --cflags --libs moe)
"${CC:-cc}" -std=c99 -pedantic-errors layer.c "${flags[@]}" -o shared
LD_LIBRARY_PATH=$lib expect "$layer" "$PWD/shared"
"${CC:-cc}" layer.c "${flags[@]}" -Wl,-rpath,"$(pkg-config --variable=libdir moe)" -o rpath
expect "$layer" "$PWD/rpath"
rm "$lib"/libmoe.so*
read -ra flags < <(pkg-config --static --cflags --libs moe)
"${CC:-cc}" layer.c "${flags[@]}" -o static
expect "$layer" "$PWD/static"
