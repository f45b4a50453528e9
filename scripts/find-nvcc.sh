#!/usr/bin/env bash
# Usage: find-nvcc.sh [NVCC...]
# Prints the first of these compilers that can build gannet. If there is none it fails, and says
# what is wrong with each one that exists.
set -euo pipefail

least_version=12.4
faults=()

for candidate in "$@"; do
    nvcc=$(command -v "$candidate") || continue
    version=$("$nvcc" --version | sed -n 's/.*release \([0-9.]*\).*/\1/p') || version=
    if [[ -z $version ]]; then
        faults+=("$nvcc does not report a CUDA version")
    elif ! printf '%s\n' "$least_version" "$version" | sort --version-sort --check=quiet; then
        faults+=("$nvcc is CUDA $version, and gannet needs $least_version or later")
    else
        echo "$nvcc"
        exit 0
    fi
done

if ((${#faults[@]} > 0)); then
    printf 'warning: not using CUDA: %s\n' "${faults[@]}" | sort -u >&2
fi
exit 1
