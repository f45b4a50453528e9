#!/usr/bin/env bash
# Usage: local-arch.sh NVCC
# Prints the CUDA_ARCH that this machine's GPUs need, or nothing if it has none that gannet can use.
set -euo pipefail

nvcc=${1:?usage: local-arch.sh NVCC}
hash nvidia-smi 2>/dev/null || exit 0
if ! report=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>&1); then
    echo "warning: building for the CPU alone, because nvidia-smi says: ${report%%$'\n'*}" >&2
    exit 0
fi

known=$("$nvcc" --list-gpu-code)
archs=()
while read -r capability; do
    arch=${capability/./}
    if [[ ! $arch =~ ^[0-9]+$ ]] || ((arch < 80)); then
        echo "warning: not building for a GPU of compute capability $capability; 8.0 is the least" >&2
    elif ((arch == 90)); then
        archs+=(90a)
    elif grep -qx "sm_$arch" <<<"$known"; then
        archs+=("$arch")
    else
        # The GPU is newer than the toolkit, so its driver compiles the PTX that comes with sm_80.
        archs+=(80)
    fi
done <<<"$report"
mapfile -t archs < <(printf '%s\n' "${archs[@]}" | sort -un)
echo "${archs[*]}"
