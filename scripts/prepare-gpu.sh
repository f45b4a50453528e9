#!/usr/bin/env bash
# Usage: prepare-gpu.sh FOLDER
# For a machine with no usable nvcc: fetches a toolkit into FOLDER if there is a GPU that can run
# its code. A GPU that cannot gets a warning with the remedy, and the build goes on for the CPU.
set -euo pipefail

folder=${1:?usage: prepare-gpu.sh FOLDER}
least_driver=580
least_capability=8

give_up() {
    printf 'warning: the GPU will not be used: %s\n         %s\n' "$1" "$2" >&2
    exit 0
}

if ! hash nvidia-smi 2>/dev/null; then
    # A PCI device of NVIDIA's.
    if grep -qsx 0x10de /sys/bus/pci/devices/*/vendor; then
        give_up "nvidia-smi is missing, so NVIDIA's driver does not seem to be installed." \
            "Install driver $least_driver or later, then run this again."
    fi
    exit 0
fi

if ! report=$(nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>&1); then
    give_up "nvidia-smi says: ${report%%$'\n'*}" \
        "Reboot, or reinstall the driver, until nvidia-smi lists the GPU."
fi
driver=${report%%$'\n'*}
if ((${driver%%.*} < least_driver)); then
    give_up "driver $driver is too old for the CUDA 13 compiler, the only one that can be fetched." \
        "Upgrade the driver to $least_driver or later, or install a CUDA toolkit from 12.4 to 12.9."
fi

capability=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader | sort -V | tail -n 1)
if ((${capability%%.*} < least_capability)); then
    give_up "its compute capability is $capability." \
        "gannet needs $least_capability.0 or later: an A100, an RTX 30 series GPU or anything newer."
fi

"$(dirname "$0")/fetch-cuda.sh" "$folder" ||
    give_up "the CUDA compiler could not be fetched." \
        "Mend the error above and run this again, or install a CUDA toolkit, 12.4 or later."
