"""Downloads by the real binary from a loopback Hub, into a cache that huggingface_hub shares."""

import json
import os
import pty
import shutil
import ssl
import subprocess
import time
from contextlib import contextmanager, suppress
from email.utils import formatdate
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from safetensors.numpy import load, save

from embedders import add_pooling, embed
from harness import BUILD, TIMEOUT_S, Server, environment, run_gannet, wait_until
from mock_hub import COMMIT, REPOSITORY, MockHub
from scripted import api_script

WEIGHTS = "model.safetensors"
CUT_AT = 50_000
CA_VARIABLES = ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"]


def reads_header(seen):
    return seen.range is not None and not seen.range.endswith("-")


class DownloadHub(MockHub):
    """Its mishaps and its list of downloads pass over the headers, which test_check.py tests."""

    @property
    def mishaps(self):
        return iter([]) if reads_header(self.seen[-1]) else self._mishaps

    @mishaps.setter
    def mishaps(self, replies):
        self._mishaps = replies

    def weight_downloads(self):
        return [seen for seen in super().weight_downloads() if not reads_header(seen)]


@pytest.fixture
def hub(tmp_path):
    source = tmp_path / "source"
    source.mkdir()
    api_script().save(source)
    files = {path.name: path.read_bytes() for path in source.iterdir()}
    with DownloadHub(files | {"tokenizer_config.json": b"{}"}) as mock:
        yield mock


@pytest.fixture
def env(hub, tmp_path):
    names = ["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH", "HF_HUB_CACHE"]
    names += ["HUGGINGFACE_HUB_CACHE", "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]
    unset = dict.fromkeys(names + CA_VARIABLES + ["SSL_CERT_DIR"], "")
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
    assert "TRANSFORMERS_OFFLINE" in refusal(env | {"TRANSFORMERS_OFFLINE": "1"})
    assert hub.seen == []
    serve(env | {"HF_HUB_OFFLINE": "0"})
    serve(offline)


def test_an_embedding_model_comes_with_its_pooling(hub, env, tmp_path):
    source = add_pooling(tmp_path / "source")
    hub.files |= {
        str(path.relative_to(source)): path.read_bytes() for path in source.rglob("*.json")
    }
    for offline in "", "1":
        with start(env | {"HF_HUB_OFFLINE": offline}) as server:
            assert embed(server, "a", prompt_name="query")


@pytest.mark.parametrize("has_template", [True, False])
def test_an_embedding_models_template_is_tried_before_its_weights(hub, env, tmp_path, has_template):
    source = add_pooling(tmp_path / "source")
    settings = {"modality_config": {"message": {"format": "flat"}}}
    (source / "sentence_bert_config.json").write_text(json.dumps(settings))
    hub.files |= {
        str(path.relative_to(source)): path.read_bytes() for path in source.rglob("*.json")
    }
    if has_template:
        hub.files["chat_template.jinja"] = b"Q: {{ messages[0].content }}"
        with start(env) as server:
            assert embed(server, "a") == embed(server, list(b"Q: a"))
    else:
        assert "--chat-template" in refusal(env)
    assert bool(hub.weight_downloads()) == has_template


def test_snapshot_without_a_ref(hub, env, cache, tmp_path):
    for name in hub.files:
        path = huggingface_hub.hf_hub_download(
            REPOSITORY, name, revision=COMMIT, cache_dir=cache, endpoint=hub.url, token=False
        )
    snapshot = Path(path).parent
    assert not list(cache.glob("*/refs/main"))
    offline = env | {"HF_HUB_OFFLINE": "1"}
    assert str(snapshot) in serve(offline)
    hub.close()
    assert refusal(env).endswith(f"name its folder, {snapshot}")
    shutil.copytree(snapshot, snapshot.with_name("f" * 40))
    line = refusal(offline)
    assert "2 snapshots" in line and str(snapshot) in line


@pytest.mark.parametrize("status", [408, 429, 500, 502, 503, 504])
def test_passing_failure_is_retried(hub, env, status):
    hub.faults = {name: [(status, {"Retry-After": 0})] for name in hub.files}
    hub.mishaps = iter([b"HTTP/1.1 %d Busy\r\nRetry-After: 0\r\n\r\n" % status])
    assert serve(env).count("retrying in 0 s") == len(hub.files) + 1


@pytest.mark.parametrize("fault", [(429, {"Retry-After": 1}), (503, {}), None])
def test_retry_waits(hub, env, fault):
    hub.faults = {"config.json": [fault]}
    began = time.monotonic()
    assert "retrying in 1 s" in serve(env)
    assert time.monotonic() - began >= 1


@pytest.mark.parametrize("form", ["seconds", "date", "rate limit"])
def test_sigterm_ends_a_long_wait(hub, env, form):
    headers = {
        "seconds": {"Retry-After": 250},
        "date": {"Retry-After": formatdate(time.time() + 250, usegmt=True)},
        "rate limit": {"RateLimit": '"resolvers";r=0;t=250'},
    }
    hub.faults = {"config.json": [(429, headers[form])]}
    with start(env, wait=False) as server:
        server.wait_for_log(r"retrying in 2\d\d s")
    assert len(hub.seen) == 1


def test_retries_end(hub, env):
    hub.faults = {"config.json": [(503, {"Retry-After": 0})] * 9}
    assert "HTTP 503" in refusal(env)
    assert len(hub.seen) == 5
    hub.faults = {"config.json": [(429, {"Retry-After": 3600})]}
    assert "not waiting 3600 s" in refusal(env)


def test_usable_cache_does_not_wait(hub, env, cache):
    serve(env)
    os.unlink(cached(cache, "tokenizer_config.json"))
    hub.faults = {"config.json": [(429, {"Retry-After": 100})]}
    assert "using the cached" in serve(env)


def test_older_variables_come_second(hub, env, tmp_path):
    hub.token = "hf_right"
    old, new = tmp_path / "old", tmp_path / "new"
    serve(env | {"HUGGING_FACE_HUB_TOKEN": "hf_right", "HUGGINGFACE_HUB_CACHE": old})
    assert cached(old, WEIGHTS)
    env |= {"HUGGING_FACE_HUB_TOKEN": "hf_wrong", "HUGGINGFACE_HUB_CACHE": old}
    serve(env | {"HF_TOKEN": "hf_right", "HF_HUB_CACHE": new})
    assert cached(new, WEIGHTS)


def test_private_certificate(hub, env, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "trusted/certificate.pem"
    certificate.parent.mkdir()
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=hub"
    flags = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*command.split(), *flags], check=True, capture_output=True)
    subprocess.run(["openssl", "rehash", certificate.parent], check=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with MockHub(hub.files, tls) as private:
        env["HF_ENDPOINT"] = private.url
        assert "SSL_CERT_FILE" in refusal(env)
        paths = dict.fromkeys(CA_VARIABLES, certificate) | {"SSL_CERT_DIR": certificate.parent}
        for name, path in paths.items():
            serve(env | {name: path, "HF_HOME": tmp_path / name})


def test_plain_404_is_asked_about_again(hub, env, cache):
    hub.faults = {"tokenizer_config.json": [(404, {})]}
    assert "plain 404 for tokenizer_config.json" in serve(env)
    assert cached(cache, "tokenizer_config.json") is None
    serve(env)
    assert cached_bytes(cache, "tokenizer_config.json") == b"{}"


def test_empty_markers_are_checked_once(hub, env, cache):
    serve(env)
    os.unlink(cached(cache, "tokenizer_config.json"))
    (markers,) = cache.glob("*/.no_exist/*")
    for name in "tokenizer_config.json", "generation_config.json":
        (markers / name).write_bytes(b"")
    serve(env)
    assert cached_bytes(cache, "tokenizer_config.json") == b"{}"
    assert cached(cache, "generation_config.json") is huggingface_hub._CACHED_NO_EXIST
    hub.seen.clear()
    serve(env)
    assert hub.seen == []


def test_wrong_bytes_of_the_right_length(hub, env, cache):
    data = hub.files[WEIGHTS]
    hub.mishaps = iter([cut_reply(hub) + bytes([1]) * (len(data) - CUT_AT)])
    assert "SHA-256" in refusal(env)
    serve(env)
    assert cached_bytes(cache, WEIGHTS) == data


def test_tool_template_is_fetched(hub, env, cache):
    name = "additional_chat_templates/tool_use.jinja"
    hub.files |= {"chat_template.jinja": b"plain", name: b"tools"}
    serve(env)
    assert cached_bytes(cache, name) == b"tools"


def test_vocabulary_merges_and_added_tokens_are_fetched(hub, env):
    vocab = json.loads(hub.files.pop("tokenizer.json"))["model"]["vocab"]
    hub.files |= {
        "vocab.json": json.dumps(vocab).encode(),
        "merges.txt": b"#version: 0.2\na b\n",
        "added_tokens.json": json.dumps({"<new>": len(vocab)}).encode(),
        "tokenizer_config.json": b'{"tokenizer_class": "GPT2Tokenizer"}',
    }
    for _ in range(2):
        hub.seen.clear()
        with start(env) as server:
            _, reply = server.post("/tokenize", {"prompt": "ab<new>"})
            assert reply["tokens"] == [vocab["ab"], len(vocab)]
    assert hub.seen == []


@pytest.mark.parametrize(
    ("name", "keeps_config", "remedy"),
    [
        ("pytorch_model.bin", True, "save_pretrained"),
        ("tiny-Q4_K_M.gguf", True, "safetensors checkpoint that it was made from"),
        ("tiny-Q4_K_M.gguf", False, "safetensors checkpoint that it was made from"),
        ("adapter_model.safetensors", False, "--lora-modules"),
        ("model-00001-of-00002.safetensors", True, "copy the index"),
    ],
)
def test_checkpoint_of_another_kind(hub, env, tmp_path, name, keeps_config, remedy):
    del hub.files[WEIGHTS]
    hub.files = (hub.files if keeps_config else {}) | {name: b"x"}
    folder = tmp_path / "local"
    folder.mkdir()
    for file, data in hub.files.items():
        (folder / file).write_bytes(data)
    for model in REPOSITORY, folder:
        line = refusal(env, model)
        assert f"found {name}" in line and remedy in line
    is_safetensors = name.endswith(".safetensors")
    assert ("name the folder" if is_safetensors else remedy) in refusal(env, folder / name)


def test_mirror_that_lists_no_files(hub, env):
    hub.lists_files = False
    hub.files["pytorch_model.bin"] = hub.files.pop(WEIGHTS)
    assert "save_pretrained" in refusal(env)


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
    assert [seen.name for seen in hub.seen[-2:]] == [
        f"{WEIGHTS}.index.json",
        f"api/models/{REPOSITORY}",
    ]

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
        (env["HF_HOME"] / "token").write_text("hf_right\r\n", encoding="utf-8-sig")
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
        (b"429 Too Many Requests\r\nRetry-After: 999\r\n\r\n", "refused with HTTP 429", True),
        (b"503 Service Unavailable\r\nRetry-After: 999\r\n\r\n", "refused with HTTP 503", True),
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
    serve(env)
    markers = list(env["HF_HOME"].glob("hub/*/.no_exist/*/*"))
    needed = (sum(-(-len(data) // page) for data in hub.files.values()) + len(markers)) * page
    room = {"first file": 0, "weights": needed // 2, "reference": needed}[place]
    with small_disk(tmp_path, f"size={needed + page}") as disk:
        env |= {"HF_HUB_CACHE": disk}
        (disk / "ballast").write_bytes(bytes(needed + page - room))
        line = refusal(env)
        assert "No space left on device" in line and "HF_HOME" in line
        if place != "reference":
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
    tensors = load(hub.files[WEIGHTS])
    ballast = np.zeros(2_000_000 - len(hub.files[WEIGHTS]), np.uint8)  # enough for a bar
    hub.files[WEIGHTS] = save(tensors | {"v_head.ballast": ballast})
    ours, theirs = pty.openpty()
    command = [BUILD / "gannet", "--model", REPOSITORY, "--port", "0", "--device", "cpu"]
    with subprocess.Popen(command, env=environment(env), stderr=theirs) as process:
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # how a terminal says that its other end has closed
            while piece := os.read(ours, 4096):
                shown += piece
                if b" is ready in " in shown:
                    process.terminate()
        process.wait(TIMEOUT_S)
    os.close(ours)
    assert b"\r  [" + b"#" * 30 + b"] 100%  2 of 2 MB" in shown
