#!/usr/bin/env bash
# Usage: install.sh DESTDIR PREFIX SYSCONFDIR PROGRAM [TOOLKIT]
# Copies the server, its systemd unit and, unless there are some already, its settings. From a CUDA
# toolkit it copies cuBLASLt, so that the server needs neither the toolkit nor the source tree.
set -euo pipefail
shopt -s nullglob extglob
umask 022

destdir=$1 prefix=$2 sysconfdir=$3 program=$4 toolkit=${5:-}
here=$(dirname "$0")

if [[ $prefix != /* || $sysconfdir != /* ]]; then
    echo "error: PREFIX and SYSCONFDIR must be absolute paths" >&2
    exit 1
fi

if [[ -n $toolkit ]]; then
    cublas=("$toolkit"/{lib64,lib,lib/*-linux-gnu}/libcublasLt.so.+([0-9]))
    if ((${#cublas[@]} == 0)); then
        echo "error: $toolkit has no libcublasLt.so.N; install its cuBLAS, or build with NVCC=" >&2
        exit 1
    fi
    install -vD -m 644 -t "$destdir$prefix/lib/gannet" "${cublas[0]}"
    for licence in "$toolkit"/@(EULA.txt) "$toolkit"/notices/nvidia_cublas-*/{.,*}/@(License.txt); do
        install -v -m 644 "$licence" "$destdir$prefix/lib/gannet/NVIDIA-LICENSE.txt"
    done
fi

install -vD "$program" "$destdir$prefix/bin/gannet"
unit=$(<"$here/gannet.service.in")
unit=${unit//@PREFIX@/"$prefix"}
mkdir -p "$destdir$prefix/lib/systemd/system"
echo "${unit//@SYSCONFDIR@/"$sysconfdir"}" >"$destdir$prefix/lib/systemd/system/gannet.service"
if [[ ! -e $destdir$sysconfdir/gannet/gannet.env ]]; then
    install -vD -m 600 "$here/gannet.env" "$destdir$sysconfdir/gannet/gannet.env"
fi
