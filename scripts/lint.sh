#!/usr/bin/env bash
# Usage: [PYTHON=python3] lint.sh
# Runs every formatter and static check from the top of the source tree, and changes nothing.
set -euo pipefail
shopt -s globstar nullglob

python=${PYTHON:-python3}
c_files=({base,bench,config,engine,kernels,kvcache,server,tests,text}/**/*.c)
other_files=({base,bench,config,engine,include,kernels,kvcache,server,tests,text}/**/*.{h,cu,cuh})
status=0

check() {
    echo "== $1"
    "${@:2}" || status=1
}

# shellcheck disable=SC2317  # check calls it.
lint_run_lines() {
    "$python" scripts/try_image.py --print-shell | shellcheck --shell=sh -
}

check clang-format clang-format --dry-run --Werror "${c_files[@]}" "${other_files[@]}"
check includes "$python" scripts/check_includes.py
check shellcheck shellcheck {packaging,scripts,tests}/**/*.sh packaging/debian/* .ci/run
check "shellcheck of the Dockerfile" lint_run_lines
if hash hadolint 2>/dev/null; then
    # Debian removes old versions, so a pinned package would soon break the build.
    check hadolint hadolint --ignore DL3008 docker/Dockerfile
else
    echo "== hadolint: skipped, since it is not on the PATH"
fi
check "compose schema" "$python" -m check_jsonschema --builtin-schema vendor.compose-spec \
    docker/compose.yaml
check "ruff check" "$python" -m ruff check
check "ruff format" "$python" -m ruff format --check
check mypy "$python" -m mypy
# Huge pages for its heap make the analyzer faster.
export GLIBC_TUNABLES=glibc.malloc.hugetlb=1
# A third of the analyzer's usual budget for a function halves its time. The last flag silences each
# file's count of the warnings hidden in system headers.
check clang-tidy xargs -P "$(nproc)" -I {} clang-tidy --quiet {} -- -std=c11 -D_GNU_SOURCE -I. \
    -Xclang -analyzer-config -Xclang max-nodes=75000 -fno-caret-diagnostics \
    < <(printf '%s\n' "${c_files[@]}")
exit "$status"
