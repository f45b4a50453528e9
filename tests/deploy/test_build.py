"""The Makefile and scripts, run against stand-ins for nvcc, the driver and the package manager."""

import itertools
import os
import re
import shutil
import subprocess

import pytest

from harness import ROOT


@pytest.fixture
def tools(tmp_path):
    """The only folder on PATH. It starts with what the scripts use but never install."""
    folder = tmp_path / "bin"
    folder.mkdir()
    for name in ["bash", "dirname", "env", "grep", "realpath", "sed", "sort", "tail"]:
        (folder / name).symlink_to(shutil.which(name))
    return folder


def stand_in(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def toolkit(folder, version):
    report = f"echo 'Cuda compilation tools, release {version}, V1'"
    codes = "printf 'sm_%s\\n' 75 80 86 89 90"
    return stand_in(folder / "bin/nvcc", f"case $1 in --version) {report} ;; *) {codes} ;; esac")


def run(*command, path=os.environ["PATH"]):
    return subprocess.run(
        command, cwd=ROOT, env={"PATH": str(path)}, capture_output=True, text=True
    )


def test_the_first_usable_compiler_is_chosen(tmp_path):
    old, new = toolkit(tmp_path / "old", "12.3"), toolkit(tmp_path / "new", "12.10")
    result = run("scripts/find-nvcc.sh", tmp_path / "absent", old, new)
    assert (result.stdout, result.stderr) == (f"{new}\n", "")


def test_an_old_compiler_is_refused_by_name(tmp_path):
    nvcc = toolkit(tmp_path, "12.0")
    result = run("make", f"BUILD={tmp_path}/build", f"NVCC={nvcc}")
    assert result.returncode != 0
    assert f"{nvcc} is CUDA 12.0, and gannet needs 12.4 or later" in result.stderr


@pytest.mark.parametrize(
    ("nvidia_smi", "remedy"),
    [
        ("echo 550.54.15", "Upgrade the driver to 580"),
        ("echo 'Driver/library version mismatch'; exit 18", "Reboot"),
        ("case $1 in *driver*) echo 580.1 ;; *) echo 7.5 ;; esac", "needs 8.0 or later"),
    ],
)
def test_an_unusable_gpu_gets_a_remedy_and_the_build_goes_on(tmp_path, tools, nvidia_smi, remedy):
    stand_in(tools / "nvidia-smi", nvidia_smi)
    result = run("scripts/prepare-gpu.sh", tmp_path / "cuda", path=tools)
    assert result.returncode == 0
    assert remedy in result.stderr
    assert not (tmp_path / "cuda").exists()


@pytest.mark.parametrize(
    ("nvidia_smi", "setting", "codes"),
    [
        ("echo 9.0", "", ["sm_90a"]),
        ("echo 8.9", "", ["sm_89"]),
        ("echo 12.0", "", ["sm_80", "compute_80"]),  # newer than the toolkit
        ("echo 9.0; echo 7.5; echo 8.6; echo 9.0", "", ["sm_86", "sm_90a"]),
        ("echo 9.0", "CUDA_ARCH=86", ["sm_86"]),
        ("echo 9.0", "NVCC=", []),
        ("echo 7.5", "", []),
        ("echo 'No devices were found'; exit 6", "", []),
        (None, "", []),
        (None, "NVCC=nvcc", ["sm_80", "sm_90a", "compute_80"]),
    ],
)
def test_make_run_builds_for_the_gpu_that_is_there(tmp_path, tools, nvidia_smi, setting, codes):
    for name in ["find", "make", "nproc", "pkg-config"]:
        (tools / name).symlink_to(shutil.which(name))
    toolkit(tmp_path, "12.4")
    if nvidia_smi:
        stand_in(tools / "nvidia-smi", nvidia_smi)
    command = ["make", "--dry-run", "run", f"BUILD={tmp_path}/build", *setting.split()]
    result = run(*command, path=tools)
    assert result.returncode == 0, result.stderr
    assert list(dict.fromkeys(re.findall(r"code=(\w+)", result.stdout))) == codes
    assert ("kernels/no_cuda.c" in result.stdout) == (not codes)
    assert "kernels/cuda/bench" not in result.stdout


def test_the_gemm_benchmark_names_a_toolkit_without_cublas(tmp_path):
    nvcc = toolkit(tmp_path, "13.0")
    result = run("make", "bench-gemm", f"BUILD={tmp_path}/build", f"NVCC={nvcc}")
    assert result.returncode != 0
    assert f"needs a CUDA toolkit with cuBLAS, and {tmp_path} has none" in result.stderr


def test_only_missing_packages_are_named_and_installed(tmp_path, tools):
    calls = tmp_path / "calls"
    stand_in(tools / "apt-get", f'echo "$@" >> "{calls}"')
    stand_in(tools / "sudo", 'exec "$@"')
    stand_in(tools / "clang-format", "")
    result = run("scripts/install-packages.sh", "lint", "lint", path=tools)
    assert result.stdout == "Installing missing packages: clang-tidy shellcheck\n"
    update, install = calls.read_text().splitlines()
    assert update.startswith("update") and install.endswith(" clang-tidy shellcheck")

    calls.unlink()
    stand_in(tools / "clang-tidy", "")
    stand_in(tools / "shellcheck", "")
    assert run("scripts/install-packages.sh", "lint", path=tools).returncode == 0
    assert not calls.exists()


def test_a_changed_flag_rebuilds_and_nothing_else_does(tmp_path):
    def compiles(*settings):
        result = run("make", f"BUILD={tmp_path}", "NVCC=", *settings, f"{tmp_path}/base/log.c.o")
        assert result.returncode == 0, result.stderr
        return result.stdout.startswith("CC ")

    assert compiles()
    assert not compiles()
    assert not compiles("CUDA_ARCH=80")
    assert compiles("CFLAGS=-O0 -DQUOTED='a b'")
    assert not compiles("CFLAGS=-O0 -DQUOTED='a b'")


@pytest.mark.parametrize("racecheck_status", [0, 1])
def test_every_gpu_stage_runs_and_any_failure_counts(tmp_path, tools, racecheck_status):
    names = ["attention", "cache", "draws", "layers", "sample"]
    for build, name in itertools.product(["full", "sm80"], names):
        suite = tmp_path / build / f"tests/ops/test_{name}"
        stand_in(suite, f'echo "ran {build} {name} $TEST_DEVICE $TEST_QUICK"')
        suite.with_suffix(".c.o").touch()
    stand_in(tools / "compute-sanitizer", f'"$5"; [ "$2" = memcheck ] || exit {racecheck_status}')
    stand_in(tools / "python3", 'echo "ran $*"')
    result = run("scripts/test-gpu.sh", tmp_path / "full", tmp_path / "sm80", path=tools)
    assert [line.strip() for line in result.stdout.splitlines() if line.startswith("ran ")] == [
        *(f"ran full {name} cuda" for name in names),
        *2 * [f"ran full {name} cuda 1" for name in names if name != "draws"],
        *(f"ran sm80 {name} cuda" for name in names),
        "ran -m pytest tests/gpu/test_library.py",
        "ran -m pytest tests/gpu",
    ]
    assert result.returncode == racecheck_status
    assert ("racecheck" in result.stderr) == bool(racecheck_status)


CI_TESTS = ["test", "test-parity", "test-clients", "test-bench", "test-sanitized"]
CI_PARTS = [*CI_TESTS, "soak-threads", "fuzz", "lint"]


def run_ci(top, tools, make):
    (top / ".ci").mkdir()
    (top / "build").mkdir()
    for name in ["cat", "nice"]:
        (tools / name).symlink_to(shutil.which(name))
    for name in ["install-packages", "fetch-promtool", "fetch-oldest-cuda"]:
        stand_in(top / f"scripts/{name}.sh", "")
    stand_in(top / "scripts/find-nvcc.sh", 'echo "$1"')
    stand_in(tools / "make", make)
    return run(shutil.copy(ROOT / ".ci/run", top / ".ci"), path=tools)


@pytest.mark.parametrize("failing", [None, *CI_PARTS])
def test_every_part_of_ci_runs_and_any_failure_counts(tmp_path, tools, failing):
    result = run_ci(tmp_path, tools, f'echo "$1"; [ "$1" != {failing} ]')
    assert result.stdout.split() == ["python", *CI_PARTS]
    assert result.returncode == bool(failing)


@pytest.mark.parametrize("has_micromamba", [True, False])
def test_ci_compiles_with_the_oldest_toolkit_or_says_so(tmp_path, tools, has_micromamba):
    if has_micromamba:
        stand_in(tools / "micromamba", "")
    result = run_ci(tmp_path, tools, 'echo "$* $WERROR $FAIL_SKIPS"')
    folder = "cuda-oldest" if has_micromamba else "cuda"
    assert f"test NVCC=build/{folder}/bin/nvcc 1 1" in result.stdout.splitlines()
    assert ("does not try the oldest" in result.stderr) != has_micromamba
