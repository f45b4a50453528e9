#!/usr/bin/env bash
# Usage: install.sh DESTDIR PREFIX SYSCONFDIR PROGRAM
# Copies the server, its systemd unit and, unless there are some already, its settings.
set -euo pipefail
umask 022

destdir=$1 prefix=$2 sysconfdir=$3 program=$4
here=$(dirname "$0")

if [[ $prefix != /* || $sysconfdir != /* ]]; then
    echo "error: PREFIX and SYSCONFDIR must be absolute paths" >&2
    exit 1
fi

install -vD "$program" "$destdir$prefix/bin/gannet"
# 0.1.0 kept a copy of cuBLASLt there, of 540 MB.
rm -rfv "$destdir$prefix/lib/gannet"
unit=$(<"$here/gannet.service.in")
unit=${unit//@PREFIX@/"$prefix"}
mkdir -p "$destdir$prefix/lib/systemd/system"
echo "${unit//@SYSCONFDIR@/"$sysconfdir"}" >"$destdir$prefix/lib/systemd/system/gannet.service"
if [[ ! -e $destdir$sysconfdir/gannet/gannet.env ]]; then
    install -vD -m 600 "$here/gannet.env" "$destdir$sysconfdir/gannet/gannet.env"
fi
