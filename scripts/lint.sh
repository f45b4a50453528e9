#!/usr/bin/env bash
# Usage: [PYTHON=python3] lint.sh
# Runs every formatter and static check from the top of the source tree, and changes nothing.
set -euo pipefail
shopt -s globstar nullglob

python=${PYTHON:-python3}
c_files=({base,bench,config,engine,kernels,kvcache,server,tests}/**/*.c)
other_files=({base,bench,config,engine,include,kernels,kvcache,server,tests}/**/*.{h,cu,cuh})
status=0

check() {
    echo "== $1"
    "${@:2}" || status=1
}

check clang-format clang-format --dry-run --Werror "${c_files[@]}" "${other_files[@]}"
check shellcheck shellcheck scripts/*.sh .ci/run
check "ruff check" "$python" -m ruff check
check "ruff format" "$python" -m ruff format --check
check mypy "$python" -m mypy
# Huge pages for its heap make the analyzer faster.
export GLIBC_TUNABLES=glibc.malloc.hugetlb=1
# The last flag silences each file's count of the warnings hidden in system headers.
check clang-tidy xargs -P "$(nproc)" -I {} clang-tidy --quiet {} -- -std=c11 -D_GNU_SOURCE -I. \
    -fno-caret-diagnostics < <(printf '%s\n' "${c_files[@]}")
exit "$status"
