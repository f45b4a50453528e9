#!/usr/bin/env bash
# Usage: fetch-oldest-cuda.sh FOLDER
# Makes FOLDER the oldest CUDA toolkit that find-nvcc.sh accepts, from conda-forge. Needs micromamba.
set -euo pipefail

folder=${1:?usage: fetch-oldest-cuda.sh FOLDER}
version=$(sed -n 's/^least_version=//p' "$(dirname "$0")/find-nvcc.sh")

if [[ $("$folder/bin/nvcc" --version 2>/dev/null) == *"release $version,"* ]]; then
    exit 0
fi
echo "Fetching CUDA $version into $folder (850 MB on disk)"
# Not cuda-nvcc, which brings a host compiler of its own. cuBLAS is for the GEMM benchmark alone.
micromamba create --yes --quiet --prefix "$(realpath -m "$folder")" --override-channels \
    --channel conda-forge "cuda-version=$version" cuda-nvcc-impl cuda-cudart-static libcublas-dev
