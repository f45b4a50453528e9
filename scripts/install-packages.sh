#!/usr/bin/env bash
# Usage: install-packages.sh GROUP...
# The groups are build, run, cuda, deb, image, test, browser, deploy, proxy, bench, fuzz and lint.
# Installs the Debian or Ubuntu packages that those groups lack. It looks for what a package
# provides, not for its name, so tools that were installed another way count.
set -euo pipefail

missing=()

# need PACKAGE PROBE...: the package is missing if the probe fails.
need() {
    if ! "${@:2}" >/dev/null 2>&1 && [[ " ${missing[*]} " != *" $1 "* ]]; then
        missing+=("$1")
    fi
}

need_pip() {
    need ca-certificates test -s /etc/ssl/certs/ca-certificates.crt
    need python3-venv python3 -c 'import ensurepip'
}

for group in "$@"; do
    case $group in
    build)
        need build-essential hash cc g++ make
        need pkg-config hash pkg-config
        need libcjson-dev pkg-config --exists libcjson
        need libcurl4-openssl-dev pkg-config --exists libcurl
        need libjemalloc-dev pkg-config --exists jemalloc
        need libmicrohttpd-dev pkg-config --exists libmicrohttpd
        need libpcre2-dev pkg-config --exists libpcre2-8
        need libutf8proc-dev pkg-config --exists libutf8proc
        need nettle-dev pkg-config --exists nettle
        ;;
    run)
        need ca-certificates test -s /etc/ssl/certs/ca-certificates.crt
        need curl hash curl
        ;;
    cuda)
        need_pip
        ;;
    test)
        need dpkg-dev hash dpkg-shlibdeps
        need check pkg-config --exists check
        need_pip
        ;;
    deb)
        need dpkg-dev hash dpkg-shlibdeps
        ;;
    image)
        need ca-certificates test -s /etc/ssl/certs/ca-certificates.crt
        need debian-archive-keyring test -e /usr/share/keyrings/debian-archive-keyring.gpg
        need debootstrap hash debootstrap
        need python3 hash python3
        ;;
    browser)
        # Ubuntu has no such package, and there the page's tests say that they are skipped.
        if grep -qsx ID=debian /etc/os-release; then
            need chromium-headless-shell hash chromium-headless-shell
        fi
        ;;
    deploy)
        need systemd hash systemd-analyze
        ;;
    proxy)
        need nginx-light env PATH="$PATH:/usr/sbin" nginx -v
        ;;
    bench)
        need wrk hash wrk
        # torch.compile builds against Python.h.
        need python3-dev python3 -c \
            'import sysconfig; open(sysconfig.get_path("include") + "/Python.h")'
        ;;
    fuzz)
        need clang hash clang
        need libclang-rt-dev compgen -G \
            "$(clang -print-resource-dir 2>/dev/null)/lib/*/libclang_rt.fuzzer*.a"
        ;;
    lint)
        need clang-format hash clang-format
        need clang-tidy hash clang-tidy
        need shellcheck hash shellcheck
        ;;
    *)
        echo "error: there is no package group '$group'" >&2
        exit 2
        ;;
    esac
done

if ((${#missing[@]} == 0)); then
    exit 0
fi
if ! hash apt-get 2>/dev/null; then
    echo "warning: without apt-get, install the equivalents of these yourself: ${missing[*]}" >&2
    exit 0
fi

as_root=(env DEBIAN_FRONTEND=noninteractive)
if ((EUID != 0)); then
    if ! hash sudo 2>/dev/null; then
        echo "error: packages are missing and there is no sudo. As root, run:" >&2
        echo "  apt-get update && apt-get install ${missing[*]}" >&2
        exit 1
    fi
    as_root=(sudo "${as_root[@]}")
fi

echo "Installing missing packages: ${missing[*]}"
# One dead third-party source fails the update, though the lists that matter have arrived.
"${as_root[@]}" apt-get update -qq || echo "warning: some package lists were not updated" >&2
# A machine that has just booted is often still busy with its automatic upgrades.
"${as_root[@]}" apt-get install -qq --no-install-recommends -o DPkg::Lock::Timeout=300 \
    -o Dpkg::Use-Pty=0 "${missing[@]}" >/dev/null
