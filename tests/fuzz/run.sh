#!/usr/bin/env bash
# Usage: [FUZZ_SECONDS=600] [FUZZ_SEED=n] run.sh PROGRAM...
# Runs each libFuzzer program for that much processor time, and prints one line about it. Its log,
# corpus and findings go beside it. With a seed it starts from the seed inputs alone.
set -euo pipefail

here=$(dirname "$0")
export FUZZ_SECONDS=${FUZZ_SECONDS:-600}
export UBSAN_OPTIONS=print_stacktrace=1
export ASAN_OPTIONS=quarantine_size_mb=32:malloc_context_size=8
TIMEFORMAT='processor: %U %S'
status=0

for program in "$@"; do
    name=${program##*/fuzz_}
    scratch=$(mktemp -d)
    corpus=$program.corpus
    if [[ -n ${FUZZ_SEED:-} ]]; then
        corpus=$scratch/corpus
    fi
    mkdir -p "$corpus"
    findings=0
    { time TMPDIR=$scratch "$program" -seed="${FUZZ_SEED:-0}" -max_len=4096 -len_control=20 \
        -mutate_depth=2 -reload=0 -close_fd_mask=2 -print_final_stats=1 \
        -dict="$here/dictionaries/$name.dict" \
        -artifact_prefix="$program." "$corpus" "$here/seeds/$name"; } >"$program.log" 2>&1 ||
        findings=1
    rm -r "$scratch"
    awk -v name="$name" -v findings="$findings" '
        $3 == "cov:" { edges = $4 }
        $1 == "stat::number_of_executed_units:" { runs = $2 }
        $1 == "processor:" { seconds = $2 + $3 }
        END { printf "%-12s cpu_seconds=%.0f runs=%d edges=%d findings=%d\n",
              name, seconds, runs, edges, findings }' "$program.log"
    if ((findings > 0)); then
        grep -v '^#[0-9]' "$program.log" | tail -n 80 >&2
        status=1
    fi
done
exit "$status"
