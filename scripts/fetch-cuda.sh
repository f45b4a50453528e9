#!/usr/bin/env bash
# Usage: fetch-cuda.sh FOLDER
# Makes FOLDER a CUDA 13.0 toolkit, out of the wheels that NVIDIA publishes on PyPI. No older
# toolkit can be had this way: the CUDA 12 wheels hold ptxas but not nvcc.
set -euo pipefail

folder=${1:?usage: fetch-cuda.sh FOLDER}
wheels=(
    nvidia-cuda-cccl==13.0.85
    nvidia-cuda-crt==13.0.88
    nvidia-cuda-nvcc==13.0.88
    nvidia-cuda-runtime==13.0.96
    nvidia-nvvm==13.0.88
)

"$(dirname "$0")/install-packages.sh" cuda
echo "Fetching NVIDIA's compiler into $folder"

# The folder appears whole or not at all.
mkdir -p "$(dirname "$folder")"
staging=$(mktemp -d "$folder.XXXXXX")
trap 'rm -rf "$staging"' EXIT
python3 -m venv "$staging/venv"
"$staging/venv/bin/python" -m pip install --disable-pip-version-check --no-deps \
    --only-binary :all: --target "$staging/wheels" "${wheels[@]}"
mkdir "$staging/wheels/nvidia/cu13/notices"
mv "$staging"/wheels/*.dist-info "$staging/wheels/nvidia/cu13/notices"
mv --no-target-directory "$staging/wheels/nvidia/cu13" "$folder"
