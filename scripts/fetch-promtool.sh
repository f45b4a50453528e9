#!/usr/bin/env bash
# Usage: fetch-promtool.sh FOLDER
# Unpacks promtool from Debian's or Ubuntu's package into the folder. Installing that package would
# also start a Prometheus server.
set -euo pipefail

mkdir -p "$1"
folder=$(realpath "$1")
if [[ -x $folder/promtool ]]; then
    exit 0
fi
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
# Later releases give the program a package of its own.
apt-get download -qq promtool 2>/dev/null || apt-get download -qq prometheus
dpkg-deb --fsys-tarfile ./*.deb | tar -x ./usr/bin/promtool
mv usr/bin/promtool "$folder"
