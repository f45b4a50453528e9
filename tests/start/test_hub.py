"""Downloads by the real binary from a loopback Hub, into a cache that huggingface_hub shares."""

import json
import os
import pty
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import huggingface_hub
import pytest
from safetensors.numpy import load, save

from harness import BUILD, TIMEOUT_S, Server, environment, run_gannet, wait_until
from mock_hub import COMMIT, REPOSITORY, MockHub
from scripted import api_script

WEIGHTS = "model.safetensors"
CUT_AT = 50_000


@pytest.fixture
def hub(tmp_path):
    source = tmp_path / "source"
    source.mkdir()
    api_script().save(source)
    files = {path.name: path.read_bytes() for path in source.iterdir()}
    with MockHub(files | {"tokenizer_config.json": b"{}"}) as mock:
        yield mock


@pytest.fixture
def env(hub, tmp_path):
    unset = dict.fromkeys(["HF_TOKEN", "HF_TOKEN_PATH", "HF_HUB_CACHE", "HF_HUB_OFFLINE"], "")
    return unset | {"HF_HOME": tmp_path / "home", "HF_ENDPOINT": hub.url + "/", "no_proxy": "*"}


@pytest.fixture
def cache(env):
    return env["HF_HOME"] / "hub"


def cached(cache, name):
    return huggingface_hub.try_to_load_from_cache(REPOSITORY, name, cache_dir=cache)


def cached_bytes(cache, name):
    with open(cached(cache, name), "rb") as file:
        return file.read()


def start(env, wait=True):
    return Server(REPOSITORY, "--device", "cpu", env=env, wait=wait)


def serve(env):
    with start(env) as server:
        assert server.generate("a", max_new_tokens=1)["usage"]["completion_tokens"] == 1
    return server.log()


def refusal(env, repository=REPOSITORY):
    result = run_gannet("--model", repository, "--port", 0, "--device", "cpu", env=env)
    assert result.returncode == 1, result.stderr
    return result.stderr.splitlines()[-1]


def cut_reply(hub):
    data = hub.files[WEIGHTS]
    return b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(data), data[:CUT_AT])


def wait_for_partial_file(hub, cache):
    pattern = f"*/blobs/{hub.etag(WEIGHTS)}*.incomplete"
    wait_until(
        lambda: any(path.stat().st_size == CUT_AT for path in cache.glob(pattern)),
        "a part of the weights",
    )


def test_huggingface_hub_reuses_our_download(hub, env, cache):
    needed = set(hub.files)
    hub.files |= {"pytorch_model.bin": b"x", "consolidated.safetensors": b"x"}
    assert "\r" not in serve(env)
    assert {seen.name for seen in hub.seen if seen.method == "GET"} == needed
    (repository,) = huggingface_hub.scan_cache_dir(cache).repos
    files = repository.refs["main"].files
    assert {file.file_name: file.blob_path.name for file in files} == {
        name: hub.etag(name) for name in needed
    }
    assert cached_bytes(cache, WEIGHTS) == hub.files[WEIGHTS]
    hub.seen.clear()
    huggingface_hub.hf_hub_download(
        REPOSITORY, WEIGHTS, cache_dir=cache, endpoint=hub.url, token=False
    )
    assert hub.weight_downloads() == []


def test_we_reuse_its_download(hub, env, tmp_path):
    elsewhere = tmp_path / "elsewhere"
    for name in "config.json", "tokenizer.json", WEIGHTS:
        huggingface_hub.hf_hub_download(
            REPOSITORY, name, cache_dir=elsewhere, endpoint=hub.url, token=False
        )
    hub.seen.clear()
    serve(env | {"HF_HUB_CACHE": elsewhere})
    assert hub.weight_downloads() == []
    assert cached_bytes(elsewhere, "tokenizer_config.json") == b"{}"


def test_complete_cache_asks_the_hub_nothing(hub, env):
    serve(env)
    hub.seen.clear()
    serve(env)
    assert hub.seen == []


def test_unreachable_hub(hub, env, cache, tmp_path):
    serve(env)
    os.unlink(cached(cache, "tokenizer_config.json"))
    hub.close()
    assert "using the cached" in serve(env)
    assert f"cannot download config.json from {hub.url}" in refusal(env | {"HF_HOME": tmp_path})


def test_offline(hub, env):
    offline = env | {"HF_HUB_OFFLINE": "TRUE"}
    assert "HF_HUB_OFFLINE" in refusal(offline)
    assert hub.seen == []
    serve(env | {"HF_HUB_OFFLINE": "0"})
    serve(offline)


def test_shards(hub, env):
    tensors = load(hub.files.pop(WEIGHTS))
    weight_map = {name: f"part-{i % 2}.safetensors" for i, name in enumerate(tensors)}
    for shard in set(weight_map.values()):
        hub.files[shard] = save(
            {name: tensors[name] for name in tensors if weight_map[name] == shard}
        )
    hub.files[f"{WEIGHTS}.index.json"] = json.dumps({"weight_map": weight_map}).encode()
    serve(env)
    assert len(hub.weight_downloads()) == 2
    hub.seen.clear()
    serve(env)
    assert hub.seen == []


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"config.json": b'{"model_type": "mamba"}'}, '"mamba" is not supported'),
        ({"config.json": None}, "no config.json"),
        ({"tokenizer.json": None}, "no tokenizer.json"),
        ({"tokenizer.json": b'{"model": {"type": "Unigram"}}'}, '"Unigram" is not supported'),
        ({WEIGHTS: None}, "other formats"),
    ],
    ids=["architecture", "config", "tokenizer", "unigram", "weights"],
)
def test_refusal_comes_before_the_weights(hub, env, changes, cause):
    hub.files = {name: data for name, data in (hub.files | changes).items() if data}
    assert cause in refusal(env)
    assert hub.weight_downloads() == []


def test_commit_that_is_no_file_name(hub, env):
    hub.commit = "../../elsewhere"
    assert "X-Repo-Commit" in refusal(env)
    assert not env["HF_HOME"].exists()


def test_etag_that_is_no_file_name(hub, env):
    hub.etag = lambda name: "../../../../elsewhere"
    assert "ETag" in refusal(env)
    assert not env["HF_HOME"].exists()


@pytest.mark.parametrize("name", ["../source/" + WEIGHTS, "{source}/" + WEIGHTS, "..", "a/../.."])
def test_index_cannot_name_a_file_outside_its_folder(hub, env, tmp_path, name):
    index = {"weight_map": {"lm_head.weight": name.format(source=tmp_path / "source")}}
    del hub.files[WEIGHTS]
    hub.files[f"{WEIGHTS}.index.json"] = json.dumps(index).encode()
    assert "within the folder" in refusal(env)
    assert hub.seen[-1].name == f"{WEIGHTS}.index.json"

    folder = tmp_path / "local"
    folder.mkdir()
    for file, data in hub.files.items():
        (folder / file).write_bytes(data)
    assert "within the folder" in refusal(env, folder)


def test_gated_and_unknown_repositories_name_the_remedy(hub, env):
    hub.token = "hf_right"
    line = refusal(env)
    assert f"accept its terms at {hub.url}/{REPOSITORY}" in line and "set HF_TOKEN" in line
    line = refusal(env | {"HF_TOKEN": "hf_wrong"})
    assert "check that your token" in line and "hf_wrong" not in line
    assert "check the name" in refusal(env, "owner/typo")


@pytest.mark.parametrize(("source", "host"), [("variable", "localhost"), ("file", "127.0.0.1")])
def test_token_reaches_the_hub_alone(hub, env, source, host):
    """The storage is on another host, or only on another port, and is asked again after a cut."""
    hub.token, hub.storage_host = "hf_right", host
    hub.mishaps = iter([cut_reply(hub)])
    if source == "file":
        env["HF_HOME"].mkdir()
        (env["HF_HOME"] / "token").write_text("hf_right\r\n")
    else:
        env["HF_TOKEN"] = " hf_right\n"
    assert hub.token not in serve(env)
    assert {seen.authorization for seen in hub.seen if seen.is_storage} == {None}


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_cut_download_is_not_used_and_is_resumed(hub, env, cache, honours_ranges):
    hub.cut_at = CUT_AT
    hub.honours_ranges = honours_ranges
    assert f"cannot download {WEIGHTS}" in refusal(env)
    assert not list(cache.glob(f"*/blobs/{hub.etag(WEIGHTS)}"))
    assert not list(cache.glob(f"*/snapshots/{COMMIT}/{WEIGHTS}"))
    assert "HF_HUB_OFFLINE" in refusal(env | {"HF_HUB_OFFLINE": "1"})
    hub.cut_at = None
    serve(env)
    assert hub.weight_downloads()[-1].range == f"bytes={CUT_AT}-"
    assert cached_bytes(cache, WEIGHTS) == hub.files[WEIGHTS]


@pytest.mark.parametrize(
    ("mishap", "cause", "resumes"),
    [
        (b"403 Forbidden\r\n\r\n", "refused with HTTP 403", True),
        (b"404 Not Found\r\n\r\n", "refused with HTTP 404", True),
        (b"429 Too Many Requests\r\n\r\n", "refused with HTTP 429", True),
        (b"503 Service Unavailable\r\n\r\n", "refused with HTTP 503", True),
        (b"200 OK\r\nContent-Length: 7\r\n\r\nSign in", "offered 7 bytes", True),
        (b"206 Partial Content\r\nContent-Length: 4\r\n\r\ntail", "offered 4 bytes", True),
        (b"200 OK\r\n\r\nSign in", "ended after 7 of", False),
    ],
    ids=["403", "404", "429", "503", "page", "other-range", "page-of-no-length"],
)
def test_wrong_reply_after_a_cut_never_enters_the_file(hub, env, cache, mishap, cause, resumes):
    hub.mishaps = iter([cut_reply(hub), b"HTTP/1.1 " + mishap])
    line = refusal(env)
    assert WEIGHTS in line and cause in line
    serve(env)
    assert hub.weight_downloads()[-1].range == (f"bytes={CUT_AT}-" if resumes else None)
    assert cached_bytes(cache, WEIGHTS) == hub.files[WEIGHTS]


@contextmanager
def small_disk(folder, options):
    """A tmpfs in a mount namespace of its own, reached through the process that holds it."""
    script = 'mount -t tmpfs -o "$1" tmpfs "$0" && echo mounted && exec cat'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, folder, options]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("this machine allows no new mount namespace")
        yield Path(f"/proc/{holder.pid}/root{folder}")


@pytest.mark.parametrize("place", ["first file", "weights", "reference"])
def test_full_disk(hub, env, tmp_path, place):
    page = os.sysconf("SC_PAGE_SIZE")
    needed = sum(-(-len(data) // page) for data in hub.files.values()) * page
    room = {"first file": 0, "weights": needed // 2, "reference": needed}[place]
    with small_disk(tmp_path, f"size={needed + page}") as disk:
        env |= {"HF_HUB_CACHE": disk}
        (disk / "ballast").write_bytes(bytes(needed + page - room))
        line = refusal(env)
        assert "No space left on device" in line and "HF_HOME" in line
        assert "HF_HUB_OFFLINE" in refusal(env | {"HF_HUB_OFFLINE": "1"})
        (disk / "ballast").unlink()
        serve(env)
        assert (hub.weight_downloads()[-1].range is not None) == (place == "weights")
        blobs = {path.name: path.read_bytes() for path in disk.glob("*/blobs/*")}
    assert blobs == {hub.etag(name): data for name, data in hub.files.items()}


def test_each_new_file_and_folder_fails_in_turn(hub, env, tmp_path):
    with small_disk(tmp_path, "nr_inodes=64") as disk:
        ballast = [disk / str(i) for i in range(os.statvfs(disk).f_ffree)]
        for path in ballast:
            path.touch()
        while True:
            with start(env | {"HF_HUB_CACHE": disk}, wait=False) as server:
                outcome = server.wait_for_log(r" is ready in | error: .*\n")[0]
                if "error" not in outcome:
                    break
                server.expected_exit = 1
                server.process.wait(TIMEOUT_S)
            assert "No space left on device" in outcome
            ballast.pop().unlink()
        assert os.statvfs(disk).f_ffree == 0
        assert next(disk.glob(f"*/snapshots/*/{WEIGHTS}")).read_bytes() == hub.files[WEIGHTS]


def test_sigterm_during_a_stalled_download(hub, env, cache):
    hub.cut_at, hub.holds = CUT_AT, True
    with start(env, wait=False) as server:
        wait_for_partial_file(hub, cache)
        assert server.get("/health")[0] == 503
    assert cached(cache, WEIGHTS) is None


def test_two_processes_download_once(hub, env, cache):
    hub.cut_at, hub.holds = CUT_AT, True
    with start(env, wait=False) as first:
        wait_for_partial_file(hub, cache)
        with start(env, wait=False) as second:
            second.wait_for_log("waiting for another process")
            hub.release.set()
            first.wait_for_log(" is ready in ")
            second.wait_for_log(" is ready in ")
    assert len(hub.weight_downloads()) == 1
    assert cached_bytes(cache, WEIGHTS) == hub.files[WEIGHTS]


def test_cache_that_cannot_be_written(env):
    env["HF_HOME"].write_text("a file")
    line = refusal(env)
    assert f"cannot write {env['HF_HOME']}" in line and "HF_HOME" in line


def test_terminal_gets_a_bar(hub, env):
    hub.files[WEIGHTS] = bytes(2_000_000)  # large enough for a bar, and refused once it is there
    ours, theirs = pty.openpty()
    command = [BUILD / "gannet", "--model", REPOSITORY, "--port", "0", "--device", "cpu"]
    with subprocess.Popen(command, env=environment(env), stderr=theirs) as process:
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # how a terminal says that its other end has closed
            while piece := os.read(ours, 4096):
                shown += piece
        process.wait(TIMEOUT_S)
    os.close(ours)
    assert b"\r  [" + b"#" * 30 + b"] 100%  2 of 2 MB" in shown
