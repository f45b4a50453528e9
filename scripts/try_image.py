"""Follows docker/Dockerfile without Docker, then serves a request from each image's files.

A debootstrap root stands in for debian:12-slim. Commands run in it as process 1 of their own
namespace, on the host's network. This needs root, and it is a test, not a sandbox.
"""

import argparse
import copy
import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from dataclasses import dataclass, field
from pathlib import Path

SOURCE = Path(__file__).resolve().parent.parent
BASE = "debian:12-slim"
MAX_IMAGE_BYTES = 200 * 10**6
START_TIMEOUT_S = 600
STOP_TIMEOUT_S = 150
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"

Steps = list[tuple[str, str]]


@dataclass
class Image:
    root: Path
    env: dict[str, str] = field(default_factory=lambda: {"PATH": PATH})
    settings: dict[str, str] = field(default_factory=lambda: {"USER": "0:0", "WORKDIR": "/"})

    def path(self, name: str) -> Path:
        return self.root / os.path.join(self.settings["WORKDIR"], name).lstrip("/")

    def start(
        self, command: list[str], env: dict[str, str], mounts: dict[str, str]
    ) -> "subprocess.Popen[bytes]":
        """The mounts are private to the command, and go when it ends."""
        uid, gid = self.settings["USER"].split(":")
        lines = [["mount", "-t", "proc", "proc", str(self.path("/proc"))]]
        for inside, outside in ({"/dev": "/dev"} | mounts).items():
            lines.append(["mount", "--rbind", outside, str(self.path(inside))])
        enter = [f"--root={self.root}", f"--wd={self.settings['WORKDIR']}", "-S", uid, "-G", gid]
        lines.append(["exec", "unshare", *enter, *command])
        script = " && ".join(map(shlex.join, lines))
        return subprocess.Popen(
            ["unshare", "--mount", "--pid", "--fork", "sh", "-c", script],
            env=self.env | env,
            stdin=subprocess.DEVNULL,
        )


def read_stages() -> dict[str, tuple[str, Steps]]:
    """Each stage's parent and instructions, by its name."""
    text = re.sub(r"(?m)^\s*#.*\n", "", (SOURCE / "docker/Dockerfile").read_text())
    stages: dict[str, tuple[str, Steps]] = {}
    steps: Steps = []
    for line in filter(str.strip, text.replace("\\\n", "").splitlines()):
        verb, rest = line.split(maxsplit=1)
        if verb == "FROM":
            parent, _, name = rest.split()
            steps = []
            stages[name] = parent, steps
        else:
            steps.append((verb, rest))
    return stages


def assignments(words: list[str]) -> dict[str, str]:
    return dict(word.split("=", 1) for word in words)


def run(*command: str | Path, cwd: Path | None = None) -> None:
    subprocess.run(command, cwd=cwd, check=True)


def size_bytes(root: Path) -> int:
    return int(subprocess.check_output(["du", "-sb", root]).split()[0])


class Builder:
    def __init__(self, folder: Path, arguments: dict[str, str]) -> None:
        self.folder = folder
        self.arguments = arguments
        self.stages = read_stages()
        self.images = {BASE: Image(self.bootstrap())}
        shutil.rmtree(folder / "stages", ignore_errors=True)
        self.context = folder / "stages/.context"
        self.context.mkdir(parents=True)
        everything, *kept = re.findall(r"(?m)^[^#\n].*", (SOURCE / ".dockerignore").read_text())
        if everything != "*" or not all(line.startswith("!") for line in kept):
            sys.exit("error: .dockerignore must be '*' and then exceptions")
        run("cp", "-r", "--parents", *(line[1:] for line in kept), self.context, cwd=SOURCE)

    def bootstrap(self) -> Path:
        """Stages work on copies, so this root serves later runs too."""
        root, partial = self.folder / "base", self.folder / "base.partial"
        if not root.exists():
            shutil.rmtree(partial, ignore_errors=True)
            self.folder.mkdir(parents=True, exist_ok=True)
            run("debootstrap", "--variant=minbase", "bookworm", partial)
            # Like Debian's image, it keeps no downloaded packages.
            run("find", "var/cache/apt", "var/lib/apt/lists", "-type", "f", "-delete", cwd=partial)
            (partial / "etc/apt/apt.conf.d/no-cache").write_text(
                'Dir::Cache::pkgcache ""; Dir::Cache::srcpkgcache "";\n'
                'APT::Keep-Downloaded-Packages "false";\n'
            )
            partial.rename(root)
        return root

    def build(self, name: str) -> Image:
        if name not in self.images:
            parent, steps = self.stages[name]
            image = copy.deepcopy(self.build(parent))
            original, image.root = image.root, self.folder / "stages" / name
            run("cp", "-a", original, image.root)
            arguments: dict[str, str] = {}
            for verb, rest in steps:
                print(f"== {name}: {verb} {rest}", flush=True)
                self.follow(image, verb, rest, arguments)
            self.images[name] = image
        return self.images[name]

    def follow(self, image: Image, verb: str, rest: str, arguments: dict[str, str]) -> None:
        if verb == "RUN":
            self.run_step(image, rest, arguments)
        elif verb == "COPY":
            self.copy_step(image, shlex.split(rest))
        elif verb == "ENV":
            image.env |= assignments(shlex.split(rest))
        elif verb == "ARG":
            for name, default in assignments(shlex.split(rest)).items():
                arguments[name] = self.arguments.get(name, default)
        elif verb in ("ENTRYPOINT", "EXPOSE", "HEALTHCHECK", "USER", "VOLUME", "WORKDIR"):
            image.settings[verb] = rest
            image.path(".").mkdir(parents=True, exist_ok=True)
        else:
            sys.exit(f"error: this script cannot follow {verb}")

    def run_step(self, image: Image, command: str, arguments: dict[str, str]) -> None:
        # pip trusts what the host trusts, which a proxy that inspects TLS needs.
        trusted = "/run/host-certificates"
        shutil.copy(CERTIFICATES, image.path(trusted))
        env = arguments | {"HOME": "/root", "PIP_CERT": trusted}
        if image.start(["sh", "-c", command], env, {}).wait() != 0:
            sys.exit(f"error: this step failed: {command}")
        image.path(trusted).unlink()

    def copy_step(self, image: Image, words: list[str]) -> None:
        origin = self.context
        if words[0].startswith("--from="):
            origin = self.build(words.pop(0).removeprefix("--from=")).root
        *names, destination = words
        for name in names:
            source = origin / name.lstrip("/")
            if source.is_dir() or destination.endswith("/"):
                image.path(destination).mkdir(parents=True, exist_ok=True)
            run("cp", "-a", f"{source}/." if source.is_dir() else source, image.path(destination))


def expect(condition: bool, claim: str) -> None:
    if not condition:
        sys.exit(f"error: it is not so that {claim}")
    print(f"ok: {claim}", flush=True)


def serve(image: Image, volume: Path) -> None:
    """Downloads the default model into a new volume, and asks it a question."""
    shutil.rmtree(volume, ignore_errors=True)
    run("cp", "-a", image.path(image.settings["VOLUME"]), volume)
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    env = {"GANNET_HOST": "127.0.0.1", "GANNET_PORT": str(port)}
    mounts = {image.settings["VOLUME"]: str(volume), CERTIFICATES: CERTIFICATES}
    check = json.loads(image.settings["HEALTHCHECK"].partition("CMD")[2])

    def healthy() -> bool:
        return image.start(check, env, mounts).wait() == 0

    expect(not healthy(), "the health check fails with no server")
    server = image.start(json.loads(image.settings["ENTRYPOINT"]), env, mounts)
    children = Path(f"/proc/{server.pid}/task/{server.pid}/children")
    try:
        deadline = time.monotonic() + START_TIMEOUT_S
        while not healthy() and server.poll() is None and time.monotonic() < deadline:
            time.sleep(2)
        expect(healthy(), "the health check passes")
        pid = int(children.read_text())
        status = Path(f"/proc/{pid}/status").read_text()
        expect(f"NSpid:\t{pid}\t1\n" in status, "the server is process 1")
        expect("Uid:\t0\t" not in status, "its user is not root")
        body = json.dumps({"inputs": "The capital of France is", "max_tokens": 8}).encode()
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/generate", body, 120) as reply:
            text = json.load(reply)["generated_text"]
        expect("Paris" in text, f"{text!r} names the capital of France")
        os.kill(pid, signal.SIGTERM)
        expect(server.wait(STOP_TIMEOUT_S) == 0, "SIGTERM ends it with status 0")
    finally:
        if server.poll() is None:
            for child in children.read_text().split():
                os.kill(int(child), signal.SIGKILL)
        server.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", default=["cpu", "cuda"], help="stages to try")
    parser.add_argument("--folder", type=Path, default=Path("build/image"), help="for the roots")
    parser.add_argument("--build-arg", action="append", default=[], metavar="NAME=VALUE")
    parser.add_argument("--print-shell", action="store_true", help="print the RUN lines and exit")
    options = parser.parse_args()
    stages = read_stages()
    if options.print_shell:
        for _, steps in stages.values():
            print(*(rest for verb, rest in steps if verb in ("ARG", "RUN")), sep="\n")
        return
    if unknown := set(options.targets) - set(stages):
        parser.error(f"the Dockerfile has no stage {min(unknown)}")
    if os.geteuid() != 0:
        parser.error("debootstrap and the namespaces need root")
    builder = Builder(options.folder.resolve(), assignments(options.build_arg))
    base = size_bytes(builder.build(BASE).root)
    for target in options.targets:
        image = builder.build(target)
        size = size_bytes(image.root)
        figures = f"{size / 1e6:.0f} MB, of which the base is {base / 1e6:.0f}"
        expect(
            size < MAX_IMAGE_BYTES, f"{target} is under {MAX_IMAGE_BYTES // 10**6} MB: {figures}"
        )
        serve(image, builder.folder / "volume")


if __name__ == "__main__":
    main()
