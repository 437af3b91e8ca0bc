#!/usr/bin/env bash
# The moe program writing a report, with a full disk, and on a processor that it has to share.
set -euo pipefail
moe=$1
bench=(bench --backend cpu --op combine --tokens 40 --hidden 64 --forward)
export OMP_NUM_THREADS=1

file=$(mktemp)
"$moe" check --backend cpu --size small --filter experts/swiglu --report "$file"
report=$(<"$file")
[[ $report == *"built with "*"system: Linux"*"cpu:0"*"tiers portable,"*" 0 failed"*backward*"everything passed" ]]
if "$moe" check --backend abacus --report "$file"; then exit 1; fi
report=$(<"$file")
rm "$file"
[[ $report == *"cpu:0"*'"abacus": unknown'*"something failed" ]]
grep "cannot write /nowhere/file" < <("$moe" check --report /nowhere/file 2>&1)

for command in "${bench[*]} --json" info --help "check --backend abacus --report /dev/full"; do
    # shellcheck disable=SC2086
    if message=$("$moe" $command 2>&1 >/dev/full); then
        echo "moe $command succeeded, with nowhere to write"
        exit 1
    fi
    grep "cannot write the output" <<<"$message"
done

[[ -e /proc/self/schedstat ]] || exit 0
processor=$(awk '/^Cpus_allowed_list/ { print $2 + 0 }' /proc/self/status)
taskset -c "$processor" timeout 120 sh -c 'while :; do :; done' &
trap 'kill $!' EXIT
report=$(taskset -c "$processor" "$moe" "${bench[@]}")
grep "processors were busy" <<<"$report"
[[ $report != *%* ]]
