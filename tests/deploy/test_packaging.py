"""What `make install` and `make deb` make of the built server, and the files that start it."""

import re
import shlex
import shutil
import subprocess

import pytest

from harness import BUILD, ROOT, Server, run_gannet
from scripted import api_script

PROGRAM = BUILD / "gannet"
UNIT = "lib/systemd/system/gannet.service"


def run(*command):
    # Without MAKEFLAGS, which holds the settings of the make that runs these tests.
    words = ["env", "-u", "MAKEFLAGS", *command]
    result = subprocess.run(words, cwd=ROOT, capture_output=True, text=True, umask=0o077)
    assert result.returncode == 0, result.stderr
    return result.stdout + result.stderr


def make(*words):
    """Takes the server as it is built, with or without CUDA."""
    run("make", f"--old-file={PROGRAM}", f"BUILD={BUILD}", "NVCC=", *words)


def needs(tool):
    return pytest.mark.skipif(not shutil.which(tool), reason=f"{tool} is not installed")


def files_in(folder):
    return {
        str(path.relative_to(folder)): path.stat().st_mode & 0o777
        for path in folder.rglob("*")
        if path.is_file()
    }


def check_serves(program, folder):
    api_script().save(folder / "model")
    server = Server(folder / "model", "--device", "cpu")
    server.command[:1] = ["env", "--chdir=/", str(program)]
    with server:
        assert server.generate("A")["generated_text"] == "abcdef"
        assert server.request("GET", "/ui")[0] == 200


def test_an_installed_server_serves_and_its_settings_outlast_it(tmp_path):
    prefix = tmp_path / "my prefix"
    make("install", f"PREFIX={prefix}")
    assert files_in(prefix) == {"bin/gannet": 0o755, UNIT: 0o644, "etc/gannet/gannet.env": 0o600}
    check_serves(prefix / "bin/gannet", tmp_path)

    settings = prefix / "etc/gannet/gannet.env"
    settings.write_text("GANNET_PORT=9000\n")
    make("install", f"PREFIX={prefix}")
    make("uninstall", f"PREFIX={prefix}")
    assert list(files_in(prefix)) == ["etc/gannet/gannet.env"]
    assert settings.read_text() == "GANNET_PORT=9000\n"


@pytest.mark.parametrize("target", ["install", "uninstall"])
def test_the_cublas_of_an_older_release_is_removed(tmp_path, target):
    (tmp_path / "lib/gannet").mkdir(parents=True)
    (tmp_path / "lib/gannet/libcublasLt.so.13").touch()
    (tmp_path / "lib/another.so").touch()
    make(target, f"PREFIX={tmp_path}")
    assert not (tmp_path / "lib/gannet").exists()
    assert (tmp_path / "lib/another.so").exists()


def test_the_server_needs_no_library_of_the_toolkit():
    headers = run("objdump", "-p", PROGRAM)
    assert re.search(r"NEEDED +libcurl", headers)
    assert not re.search(r"R(UN)?PATH|NEEDED +libcu(blas|dart)", headers)


@needs("dpkg-shlibdeps")
def test_the_package_names_its_libraries_and_serves(tmp_path):
    make("install", f"DESTDIR={tmp_path}/tree", "PREFIX=/usr")
    run("packaging/deb.sh", tmp_path / "tree", tmp_path)
    (package,) = tmp_path.glob("gannet_*.deb")
    depends = run("dpkg-deb", "--field", package, "Depends")
    for name in ["ca-certificates", "libcjson", "libcurl", "libjemalloc", "libmicrohttpd"]:
        assert name in depends
    root = tmp_path / "root"
    run("dpkg-deb", "--raw-extract", package, root)
    conffile = (root / "DEBIAN/conffiles").read_text().strip()
    assert (root / conffile[1:]).is_file()
    assert f"\nEnvironmentFile={conffile}\n" in (root / "usr" / UNIT).read_text()
    check_serves(root / "usr/bin/gannet", tmp_path)


@pytest.mark.parametrize("minors", [[], [0, 3]])
def test_the_unit_asks_for_every_device_file(tmp_path, minors):
    """Runs its ExecStartPre lines with a helper that notes its arguments."""
    helper = tmp_path / "helper"
    helper.write_text(f'#!/bin/sh\necho "$@" >>{tmp_path}/calls\n')
    helper.chmod(0o755)
    for minor in minors:
        gpu = tmp_path / f"gpus/0000:0{minor}:00.0"
        gpu.mkdir(parents=True)
        (gpu / "information").write_text(f"IRQ: \t 42\nDevice Minor: \t {minor}\nExcluded: No\n")
    unit = (ROOT / "packaging/gannet.service.in").read_text()
    unit = unit.replace("/usr/bin/nvidia-modprobe", str(helper))
    unit = unit.replace("/proc/driver/nvidia", str(tmp_path))
    for line in re.findall(r"(?m)^ExecStartPre=-\+(.*)", unit):
        run(*shlex.split(line))
    calls = (tmp_path / "calls").read_text().splitlines()
    assert calls == ["-c 255", *(f"-c {minor}" for minor in minors), "-c 0 -u"]


@needs("systemd-analyze")
def test_systemd_has_no_complaint_about_the_unit(tmp_path):
    make("install", f"PREFIX={tmp_path}")
    assert "gannet" not in run("systemd-analyze", "verify", tmp_path / UNIT)


@pytest.mark.parametrize(
    ("file", "setting"),
    [
        ("packaging/gannet.service.in", "TimeoutStopSec="),
        ("docker/compose.yaml", "stop_grace_period: "),
        ("docker/Dockerfile", "--stop-timeout "),
    ],
)
def test_the_time_to_stop_covers_the_default_drain(file, setting):
    usage = run_gannet("--help").stdout
    drain = sum(
        int(re.search(rf"(?ms)^ +{flag} .*?default:? (\d+)", usage)[1])
        for flag in ["--drain-delay-seconds", "--drain-seconds"]
    )
    assert int(re.search(rf"{setting}(\d+)", (ROOT / file).read_text())[1]) >= drain + 10
