"""/metrics and the log's request lines, compared with what clients saw."""

import fcntl
import os
import re
import subprocess
from contextlib import closing

import pytest

from daemons import find_program
from harness import TIMEOUT_S, Server, run_gannet, strict_json, wait_until
from scripted import api_script

CONTEXT = 1 << 18
ON_CPU = ["--device", "cpu", "--threads", 1]
ROOMY = [*ON_CPU, "--kv-tokens", CONTEXT]
ENDLESS = {"inputs": "L", "max_tokens": CONTEXT - 1}
ODD_NAME = 'a "model"\\ with\na\ttab é'
GATEWAY_NAMES = [
    "vllm:kv_cache_usage_perc",
    "vllm:num_requests_running",
    "vllm:num_requests_waiting",
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return api_script().save(tmp_path_factory.mktemp("metrics") / ODD_NAME, context=CONTEXT)


@pytest.fixture(scope="module")
def server(model):
    flags = [*ROOMY, "--max-batch", 1, "--max-queue", 3, "--log-format", "json"]
    with Server(model, *flags, env={"GANNET_MISSPELT": 1}) as running:
        yield running


def scrape(server):
    """Each sample by its name, or by its outcome or bound where it has one."""
    status, headers, text = server.request("GET", "/metrics")
    assert (status, headers["Content-Type"]) == (200, "text/plain; version=0.0.4; charset=utf-8")
    samples = {}
    for name, labels, value in re.findall(r"^([\w:]+)(\{.*\})? (\S+)$", text.decode(), re.M):
        label = re.search(r'[{,](?:outcome|le|finished_reason)="([^"]*)"\}$', labels)
        key = name.removeprefix("gannet_") + (f":{label[1]}" if label else "")
        assert key not in samples
        samples[key] = float(value)
    return samples


def growth(server, before):
    return {name: value - before[name] for name, value in scrape(server).items()}


def outcomes(samples):
    prefix = "requests_total:"
    return {k.removeprefix(prefix): n for k, n in samples.items() if k.startswith(prefix) and n}


def line_of(server, headers):
    """Waits for a request's line in a JSON log. The request has been counted by then."""
    return strict_json(server.wait_for_log(rf'.*"id":"{headers["X-Request-Id"]}".*\n')[0])


def call(server, path, body):
    """Returns the reply's bytes and the request's line."""
    status, headers, reply = server.request("POST", path, body)
    line = line_of(server, headers)
    assert line["status"] == status
    return reply, line


def test_tokens_and_times_are_those_of_the_replies(server):
    before = scrape(server)

    body = {"prompt": "p" * 99 + "L", "max_tokens": 30, "temperature": 0}
    calls = [call(server, "/v1/completions", body | more) for more in ({}, {"n": 3}, {"stop": "z"})]
    grown = growth(server, before)

    for reply, line in calls:
        usage = strict_json(reply)["usage"]
        assert (line["route"], line["outcome"]) == ("/v1/completions", "completed")
        assert line["prompt_tokens"] == usage["prompt_tokens"]
        assert line["cached_tokens"] == usage["prompt_tokens_details"]["cached_tokens"]
        assert line["generated_tokens"] == usage["completion_tokens"]
        assert 0 < line["first_token_ms"] <= line["total_ms"]
    lines = [line for _, line in calls]
    assert len({line["id"] for line in lines}) == 3
    assert outcomes(grown) == {"completed": 3}
    assert grown["prompt_tokens_total"] == 300
    assert grown["generated_tokens_total"] == 30 + 90 + 3
    assert grown["prefix_cache_queried_tokens_total"] == 500
    assert grown["prefix_cache_hit_tokens_total"] == 4 * lines[1]["cached_tokens"] > 0
    assert grown["between_tokens_seconds_count"] == 123 - 5
    for name, field in (("first_token_seconds", "first_token_ms"), ("request_seconds", "total_ms")):
        assert grown[f"{name}_count"] == grown[f"{name}_bucket:+Inf"] == 3
        logged = sum(line[field] for line in lines) / 1000
        assert grown[f"{name}_sum"] == pytest.approx(logged, abs=1e-5)
    decoding = grown["request_seconds_sum"] - grown["first_token_seconds_sum"]
    assert grown["between_tokens_seconds_sum"] <= decoding + 1e-5


def test_what_vllms_dashboard_reads(server):
    before = scrape(server)
    body = {"prompt": "p" * 99 + "L", "max_tokens": 30, "temperature": 0}
    lines = [call(server, "/v1/completions", body | more)[1] for more in ({"n": 2}, {"stop": "z"})]
    grown = {name.removeprefix("vllm:"): n for name, n in growth(server, before).items()}

    assert (grown["prompt_tokens_total"], grown["generation_tokens_total"]) == (200, 63)
    assert (grown["request_success_total:length"], grown["request_success_total:stop"]) == (2, 1)
    for name, count, total in [
        ("prompt", 3, 300),
        ("generation", 3, 63),
        ("max_num_generation", 2, 33),
    ]:
        assert grown[f"request_{name}_tokens_count"] == count
        assert grown[f"request_{name}_tokens_sum"] == total
    buckets = [grown[f"request_generation_tokens_bucket:{le}"] for le in (2, 5, 20, 50, "+Inf")]
    assert buckets == [0, 1, 1, 3, 3]
    assert grown["request_time_per_output_token_seconds_count"] == 3
    assert grown["inter_token_latency_seconds_count"] == 60
    assert grown["request_decode_time_seconds_sum"] == pytest.approx(
        grown["inter_token_latency_seconds_sum"], abs=1e-5
    )
    total = sum(line["total_ms"] for line in lines) / 1000
    assert grown["e2e_request_latency_seconds_sum"] == pytest.approx(total, abs=1e-5)
    text = server.request("GET", "/metrics")[2].decode()
    assert f',block_size="64",num_gpu_blocks="{CONTEXT // 64}"}} 1\n' in text


@pytest.mark.parametrize("n_beams", [1, 2])
def test_queue_and_prefill_add_up_to_the_first_token(model, n_beams):
    with Server(model, *ON_CPU, "--kv-tokens", 1024) as server:
        server.generate("L", max_tokens=4, num_beams=n_beams)
        samples = scrape(server)
    parts = [samples[f"vllm:request_{name}_time_seconds_sum"] for name in ("queue", "prefill")]
    assert min(parts) > 0
    assert sum(parts) == pytest.approx(samples["vllm:time_to_first_token_seconds_sum"], abs=1e-5)


def test_a_scored_prompt_generates_nothing(server):
    before = scrape(server)
    body = {"prompt": "scored", "max_tokens": 0, "echo": True, "logprobs": 1}
    _, line = call(server, "/v1/completions", body)
    grown = growth(server, before)
    assert "first_token_ms" not in line
    assert (grown["prompt_tokens_total"], grown["generated_tokens_total"]) == (6, 0)
    assert (grown["request_seconds_count"], grown["first_token_seconds_count"]) == (1, 0)


def test_gauges_and_outcomes_under_overload(server):
    server.wait_for_idle()
    before = scrape(server)
    connections = [server.send("POST", "/generate", ENDLESS) for _ in range(4)]
    wait_until(lambda: server.health()["running"] == 1, "the first request to run")
    wait_until(lambda: scrape(server)["vllm:num_requests_waiting"] == 3, "a full queue")
    # Tokens that reach the server's loop together have no gap, so a short reply may have none.
    wait_until(lambda: growth(server, before)["between_tokens_seconds_sum"] > 0, "a gap")
    busy = scrape(server)
    assert (busy["vllm:num_requests_running"], busy["max_batch"], busy["max_queue"]) == (1, 1, 3)
    share = busy["kv_pages_held"] / busy["kv_pages"]
    assert 0 < busy["vllm:kv_cache_usage_perc"] == pytest.approx(share)
    assert call(server, "/generate", {"inputs": "A"})[1]["outcome"] == "overloaded"
    for connection in connections:
        connection.close()
    wait_until(lambda: growth(server, before)["requests_total:disconnected"] == 4, "the hang-ups")
    server.wait_for_idle()

    _, line = call(server, "/generate_stream", {"inputs": "N"})
    assert (line["status"], line["outcome"], line["generated_tokens"]) == (200, "failed", 1)
    assert call(server, "/generate", {"inputs": "N"})[1]["outcome"] == "failed"
    assert call(server, "/generate", b"{")[1]["outcome"] == "invalid"
    assert call(server, "/tokenize", {"inputs": "A"})[1]["outcome"] == "completed"
    server.wait_for_idle()
    grown = growth(server, before)
    expected = {"overloaded": 1, "disconnected": 4, "failed": 2, "invalid": 1, "completed": 1}
    assert outcomes(grown) == expected
    assert grown["request_seconds_count"] == 0
    assert [scrape(server)[name] for name in GATEWAY_NAMES] == [0, 0, 0]


def test_the_engines_counters_are_those_of_health(tmp_path):
    model = api_script().save(tmp_path / "starved", context=256)
    with Server(model, *ON_CPU, "--kv-tokens", 256) as server:
        body = {"prompt": list("Lxyz"), "max_tokens": 200, "temperature": 0}
        assert server.post("/v1/completions", body)[0] == 200
        server.wait_for_idle()
        low, samples, high = server.health(), scrape(server), server.health()
    for name in ("steps", "preemptions", "guesses", "guesses_kept"):
        assert 0 < low[name] <= samples[f"{name}_total"] <= high[name]
    assert samples["kv_pages_cached"] == low["kv_pages_cached"] > 0
    assert (samples["prompt_tokens_total"], samples["generated_tokens_total"]) == (4, 800)
    assert samples["engine_healthy"] == 1


def test_the_models_name_is_escaped(server, model):
    text = server.request("GET", "/metrics")[2].decode()
    label = f'model_name="{model.parent}/' + r'a \"model\"\\ with\\na\\ttab é"'
    assert f'\ngannet_model_info{{{label},device="cpu",dtype="float32"}} 1\n' in text
    assert all(f"\n{name}{{{label}}} " in text for name in GATEWAY_NAMES)
    version = run_gannet("--version").stdout.split()[1]
    assert f'\ngannet_build_info{{version="{version}"}} 1\n' in text


def test_promtool_objects_only_to_the_colons_that_gateways_need(server):
    def check(text):
        command = [find_program("promtool"), "check", "metrics"]
        result = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
        return result.returncode, sorted((result.stdout + result.stderr).splitlines())

    call(server, "/generate", {"inputs": "A"})
    text = server.request("GET", "/metrics")[2].decode()
    names = sorted(re.findall(r"^# TYPE (vllm:\w+)", text, re.M))
    remarks = [f"{name} metric names should not contain ':'" for name in names]
    assert check(text) == (3, remarks)
    assert check(text.replace("vllm:", "vllm_")) == (0, [])


def test_every_line_is_json_and_probes_make_none(server):
    first = call(server, "/generate", {"inputs": "A"})[1]
    before = scrape(server)
    assert all(server.request("GET", p)[0] == 200 for p in ("/health", "/ready", "/metrics"))
    last = call(server, "/generate", {"inputs": "A"})[1]
    assert outcomes(growth(server, before)) == {"completed": 1}
    lines = [strict_json(line) for line in server.log().splitlines()]
    assert all(list(line)[:3] == ["time", "level", "message"] for line in lines)
    assert "GANNET_MISSPELT" in lines[0]["message"]
    assert lines[-2:] == [first, last]


def test_a_proxys_id_names_the_line(server):
    headers = {"X-Request-Id": "3f2b8c1e-7a40-4d5b-9c66-0e1d2f3a4b5c"}
    assert server.request("GET", "/info", None, headers)[0] == 200
    assert line_of(server, headers)["route"] == "/info"


def test_a_bad_option_is_reported_in_json():
    result = run_gannet("--port", "none", "--log-format", "json")
    assert (result.returncode, strict_json(result.stderr)["level"]) == (2, "error")


def test_nothing_of_a_clients_reaches_the_log_or_the_metrics(model):
    key = {"Authorization": "Bearer SECRET-key"}
    requests = [
        ("POST", "/generate?SECRET", {"inputs": "SECRET A", "SECRET": 1}, key),
        ("POST", "/generate", {"inputs": "A"}, {"Authorization": "Bearer SECRET-wrong"}),
        ("POST", "/v1/chat/completions", {"messages": [{"role": "SECRET"}]}, key),
        ("GET", "/v1/models/SECRET", None, key | {"X-Request-Id": "SECRET status=0"}),
        ("GET", "/SECRET", None, key),
        ("SECRET", "/generate", None, key),
    ]
    with Server(model, *ROOMY, "--api-key", "SECRET-key") as server:
        replies = [server.request(*request) for request in requests]
        wait_until(lambda: sum(outcomes(scrape(server)).values()) == 6, "all to be counted")
        assert outcomes(scrape(server)) == {"completed": 2, "unauthorized": 1, "invalid": 3}
        assert b"SECRET" not in server.request("GET", "/metrics")[2]
    assert b"abcdef" in replies[0][2]
    assert b"SECRET" in replies[4][2]
    assert "SECRET" not in server.log()
    assert "abcdef" not in re.sub(r"id=\w+", "", server.log())
    assert server.log().count(" info: request ") == len(requests)
    assert re.search(
        rf"Z info: request id={replies[0][1]['X-Request-Id']} route=/generate status=200 "
        r"outcome=completed prompt_tokens=8 cached_tokens=0 generated_tokens=4 "
        r"total_ms=\d+\.\d{3} first_token_ms=\d+\.\d{3}\n",
        server.log(),
    )


def test_expiry_is_a_429_and_the_drains_end_an_interruption(model):
    flags = ["--max-batch", 1, "--max-queue-seconds", 1, "--drain-seconds", 0]
    with Server(model, *ROOMY, *flags, "--log-format", "json") as server:
        blocker = server.send("POST", "/generate", ENDLESS)
        wait_until(lambda: server.health()["running"] == 1, "the first request to run")
        queued = [
            server.send("POST", "/generate", {"inputs": "A"}),
            server.send("POST", "/generate_stream", {"inputs": "A"}),
            server.send("POST", "/v1/completions", {"prompt": "A", "stream": True}),
        ]
        for connection in queued:
            with closing(connection):
                reply = connection.getresponse()
                assert (reply.status, reply.headers["Retry-After"]) == (429, "1")
                assert "waited too long" in str(strict_json(reply.read())["error"])
            line = line_of(server, reply.headers)
            assert (line["outcome"], line["generated_tokens"]) == ("expired", 0)
            assert line["total_ms"] >= 1000
        assert outcomes(scrape(server)) == {"expired": 3}

        server.process.terminate()
        with closing(blocker):
            reply = blocker.getresponse()
        assert server.process.wait(TIMEOUT_S) == 0
        line = line_of(server, reply.headers)
        assert (line["status"], line["outcome"]) == (503, "interrupted")


def test_a_log_that_nobody_reads_stops_nothing(model):
    server = Server(model, *ROOMY)
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with subprocess.Popen(server.command, env=server.env, **pipes) as process:
        try:
            log = b""
            while b" is ready in " not in log:
                log += (more := os.read(process.stderr.fileno(), 4096))
                assert more, log
            server.port = int(re.search(rb"listening on http://\S+:(\d+)\s", log)[1])
            n_bytes = fcntl.fcntl(process.stderr, fcntl.F_SETPIPE_SZ, 4096)
            n_requests = n_bytes // 50  # each line is over three times as long
            for _ in range(n_requests):
                assert server.stream("A")[-1]["generated_text"] == "abcdef"
            process.terminate()
            assert process.wait(TIMEOUT_S) == 0
            assert 0 < process.stderr.read().count(b" info: request ") < n_requests
        finally:
            process.kill()
