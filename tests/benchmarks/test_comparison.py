"""The rows beside a peer: a second gannet by its URL, and a stand-in for vLLM."""

import json
import shlex
import sys
from pathlib import Path

import pytest

from bench import charts, peers, run
from bench.driver import tables
from bench.driver.client import Client
from bench.driver.rows import select_rows
from bench.models.checkpoint import checkpoint
from harness import Server

STAND_IN = Path(__file__).with_name("vllm_stand_in.py")
PAGE_TOKENS = 64


@pytest.fixture
def bench(tmp_path, monkeypatch):
    def run_rows(*words):
        out = tmp_path / "out.json"
        flags = ["--trial", "--json", out, "--charts", tmp_path, "--server-args=--threads 1"]
        monkeypatch.setattr(sys, "argv", ["bench", *map(str, [*flags, *words])])
        return run.main(), json.loads(out.read_text())["rows"]

    monkeypatch.setattr(run, "measure_bandwidth", lambda: 1e10)
    return run_rows


@pytest.fixture
def vllm_python(tmp_path, monkeypatch):
    monkeypatch.setenv("STAND_IN_RECORD", str(tmp_path / "record"))
    path = tmp_path / "python"
    path.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, str(STAND_IN)])} "$@"\n')
    path.chmod(0o755)
    return path


def test_a_url_peer_gets_the_same_loads_and_a_failing_row_loses_no_other(bench, tmp_path):
    works = ["2x16", "prompt9000", "4x400", "prompt64", "serving", "agents", "distinct", "ready"]
    with Server(checkpoint("tiny"), "--device", "cpu", "--threads", "1") as peer:
        names = [f"tiny:{work}" for work in works]
        status, rows = bench("--peer-url", f"{peer.url}/v1/", "--peer-ready-s", 9, "--rows", *names)
    assert status == 1
    assert [name for name in rows if tables.list_errors(rows[name])] == names[:2]
    for name in names[2:6]:
        ours, theirs = (rows[name][side]["load"] for side in ("gannet", "peer"))
        assert ours["options"]["seed"] == theirs["options"]["seed"]
        assert ours["prompt_tokens"] == theirs["prompt_tokens"] > 0
        assert ours["output_tokens"] == theirs["output_tokens"] > 0
    assert [rows["tiny:distinct"][side]["value"] for side in ("gannet", "peer")] == [1, 1]
    assert tables.lead(rows["tiny:ready"]) == 9 / rows["tiny:ready"]["gannet"]["value"]
    chart = (tmp_path / "rows.svg").read_text()
    assert "tiny:agents, a token" in chart and "of gannet 0." in chart


def test_a_load_repeated_for_want_of_a_window_keeps_its_prompts(bench, monkeypatch):
    load = Client.load
    seeds = []

    def miss_the_peers_first_windows(client, *sizes, **more):
        report = load(client, *sizes, **more)
        if isinstance(client, peers.Peer):
            seeds.append(report["options"]["seed"])
            if len(seeds) <= 3:
                report["window"] = None
        return report

    monkeypatch.setattr(Client, "load", miss_the_peers_first_windows)
    with Server(checkpoint("tiny"), "--device", "cpu", "--threads", "1") as peer:
        status, rows = bench("--peer-url", peer.url, "--rows", "tiny:4x400")
    assert status == 0
    warm_up, *timed = seeds
    assert len(timed) >= 3 and warm_up not in timed
    assert set(timed) == {rows["tiny:4x400"]["gannet"]["load"]["options"]["seed"]}
    assert "the load was repeated" in rows["tiny:4x400"]["peer"]["doubts"][0]


def test_vllm_is_started_measured_and_stopped(bench, vllm_python, tmp_path):
    names = [f"tiny+fp8:{work}" for work in ("agents", "2x400", "distinct", "ready")]
    status, rows = bench("--vllm-python", vllm_python, "--rows", *names)
    assert status == 0
    start, *bodies = map(json.loads, (tmp_path / "record").read_text().splitlines())
    assert not Path(f"/proc/{start['pid']}").exists()
    command = " ".join(start["words"])
    assert f"serve {checkpoint('tiny')} " in command
    assert f"--kv-cache-memory-bytes {172_032 * 2 * 2 * 64} " in command
    assert "--quantization fp8 --kv-cache-dtype fp8" in command

    agents, decode, distinct, ready = (rows[name]["peer"] for name in names)
    assert (ready["name"], distinct["value"]) == ("vLLM 0.0.1", 6)
    assert ready["value"] > 0
    n_prompt, n_answer = (decode["load"][key] / 2 for key in ("prompt_tokens", "output_tokens"))
    assert n_answer > 200  # in a quarter as many events
    assert n_prompt + n_answer / 2 == pytest.approx(400, abs=2)
    window = decode["load"]["window"]
    assert 0 < window["steps"] < n_answer
    assert n_prompt < window["mean_context"] < n_prompt + n_answer
    assert "vLLM 0.0.1" in (tmp_path / "rows.svg").read_text()

    # The first token and the two agents' two turns of warming up come before.
    prompts = sorted((body["prompt"] for body in bodies[5:17]), key=len)
    assert agents["load"]["prompt_tokens"] == sum(map(len, prompts))
    assert list(map(len, prompts[::2])) == [500 + 93 * turn for turn in range(1, 7)]
    assert {tuple(prompt[:500]) for prompt in prompts} == {tuple(prompts[0][:500])}
    assert bodies[1]["prompt"][:500] != prompts[0][:500]
    for last in prompts[-2:]:
        assert sum(last[: len(prompt)] == prompt for prompt in prompts) == 6


def test_gannet_is_measured_alone_if_vllm_does_not_start(bench, vllm_python):
    flags = ["--vllm-python", vllm_python, "--vllm-args=--no-such-flag"]
    status, rows = bench(*flags, "--rows", "tiny:prompt64")
    assert status == 1
    assert "unrecognized arguments" in rows["tiny, the peer"]["error"]
    assert rows["tiny:prompt64"]["gannet"]["value"] > 0


def test_sides_measured_apart_are_joined(bench, vllm_python, tmp_path):
    names = ["tiny-gpt-oss:4x400", "tiny-gpt-oss:start"]
    reports = []
    for flags in [], ["--peer-only", "--vllm-python", vllm_python]:
        assert bench(*flags, "--rows", *names)[0] == 0
        reports.append(json.loads((tmp_path / "out.json").read_text()))
    ours, theirs = (report["rows"][names[0]] for report in reports)
    assert "peer" not in ours and "gannet" not in theirs
    assert ours["expected_experts"] == pytest.approx(8 * (1 - 0.75**4))
    assert ours["gannet"]["load"]["options"]["temperature"] == 1
    assert theirs["peer"]["load"]["options"]["temperature"] == 1
    for ordered in reports, reports[::-1]:
        (joint,) = charts.merge(ordered)
        row = joint["rows"][names[0]]
        assert tables.lead(row) == ours["gannet"]["value"] / theirs["peer"]["value"]
        assert row["limit_tokens_per_s"] == ours["limit_tokens_per_s"] > 0
        assert joint["rows"][names[1]]["gannet"]["host_bytes"] > 0
        assert tables.format_report(joint).endswith(f"separate runs in {names[0]}")


def test_the_rows_without_a_peer(bench):
    names = [f"tiny-qwen3.5-moe:{work}" for work in ("chat", "draft", "defaults")]
    status, rows = bench("--shape", "tiny", "--rows", *names, "tiny-int4:loading")
    assert status == 0
    chat, draft, defaults = (rows[name]["gannet"] for name in names)
    for kind, least, most in ("cold", 0, 0), ("warm", 500 - 2 * PAGE_TOKENS, 532):
        for _, usage in chat[kind]:
            assert least <= usage["prompt_tokens_details"]["cached_tokens"] <= most
            assert 500 + 64 < usage["prompt_tokens"] < 500 + 128
    plain, drafting = draft["runs"]
    assert (plain["guesses"], plain["steps"]) == (0, 48)
    assert drafting["guesses_kept"] == pytest.approx(3 * 48, abs=6)
    assert f"context {defaults['value']}," in defaults["log"]
    assert rows["tiny-int4:loading, a GB of BF16"]["gannet"]["value"] >= 0


def test_a_hybrid_peer_has_room_for_its_states():
    ((model, works),) = select_rows(["qwen3.5-27b"]).items()
    words = peers.vllm_flags(model, works)
    assert "--no-enable-prefix-caching" in words
    # vLLM 0.26 gives this model blocks of 784 tokens. A stream takes 3 for its state, and 2 more.
    n_bytes = int(words[words.index("--kv-cache-memory-bytes") + 1])
    assert 32 * 5 < n_bytes / (784 * model.shape.cache_bytes(1)) < 32 * 7


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--peer-url", "http://127.0.0.1:1"], "serves one model"),
        (["--peer-url", "127.0.0.1:1", "--rows", "tiny"], "starts with http://"),
        (["--peer-only"], "needs --peer-url"),
        (["--rows", "tiny+fp4"], "is not a model"),
        (["--rows", "tiny:agent"], "is not a row"),
    ],
)
def test_bad_options_are_named(bench, capsys, words, message):
    with pytest.raises(SystemExit):
        bench(*words)
    assert message in capsys.readouterr().err
