"""Keys, CORS and request ids."""

import json
import socket
from contextlib import closing

import pytest

from harness import TIMEOUT_S, Server, run_gannet, strict_json
from scripted import api_script

KEYS = ["sk-flag-Zq81", "sk-first-Zq82", "sk-second/Zq83+="]
SITE = "https://app.example"
BODY = {"prompt": "A"}
PREFLIGHT = {
    "Access-Control-Request-Method": "POST",
    "Access-Control-Request-Headers": "authorization,content-type,x-stainless-os",
}


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def cors_headers(headers):
    return [name for name in headers if name.lower().startswith("access-control-")]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return api_script().save(tmp_path_factory.mktemp("scripted"))


@pytest.fixture(scope="module")
def server(model):
    file = model / "keys.txt"
    file.write_bytes(f"\ufeff{KEYS[1]} \r\n\r\n# the night shift\r\n\t{KEYS[2]}".encode())
    flags = ["--api-key", KEYS[0], "--api-key-file", file, "--device", "cpu", "--threads", 1]
    origins = "https://App.example:443/, http://localhost:3000"
    with Server(model, *flags, "--cors-origins", origins) as server:
        yield server
    assert "status=401" in server.log()
    assert "Zq8" not in server.log()


@pytest.mark.parametrize("value", [*(f"Bearer {key}" for key in KEYS), f"bearer   {KEYS[0]} "])
def test_each_key_opens(server, value):
    assert server.request("POST", "/generate", BODY, {"Authorization": value})[0] == 200


@pytest.mark.parametrize(
    "value",
    [
        "",
        "Bearer",
        "Bearer ",
        KEYS[0],
        f"Basic {KEYS[0]}",
        f"Bearer {KEYS[0][:-1]}",
        f"Bearer {KEYS[0]}1",
        f"Bearer {KEYS[0].upper()}",
        f"Bearer {KEYS[0]}{'x' * 2000}",
        "Bearer # the night shift",
    ],
    ids=lambda value: value[:24],
)
def test_near_misses_are_refused_and_not_repeated(server, value):
    status, headers, reply = server.request("POST", "/generate", BODY, {"Authorization": value})
    assert (status, headers["WWW-Authenticate"]) == (401, "Bearer")
    assert strict_json(reply)["error_type"] == "unauthorized"
    assert b"zq8" not in reply.lower()


def test_only_the_probes_and_the_page_are_open(server):
    spec = strict_json(server.request("GET", "/openapi.json", None, bearer(KEYS[0]))[2])
    open_paths = set()
    operations = [(path, *each) for path, item in spec["paths"].items() for each in item.items()]
    for path, method, operation in operations:
        status = server.request(method.upper(), path)[0]
        assert status == (200 if operation.get("security") == [] else 401), path
        assert str(status) in operation["responses"]
        open_paths |= {path} if status == 200 else set()
    assert open_paths == {"/", "/health", "/ping", "/ready", "/version", "/metrics", "/ui"}
    for path in ("/nowhere", "/health/", "/ui/../info", "//info", "/%69nfo", "/info?/health"):
        assert server.request("GET", path)[0] == 401, path
    assert server.get("/v1/models")[1]["error"]["code"] == "invalid_api_key"


def test_the_key_is_checked_before_the_body(server):
    assert server.request("POST", "/generate", b"{" * (5 << 20))[0] == 401
    with closing(socket.create_connection(("127.0.0.1", server.port), TIMEOUT_S)) as client:
        client.sendall(
            b"POST /generate HTTP/1.1\r\nHost: a\r\n"
            b"Expect: 100-continue\r\nContent-Length: 9\r\n\r\n"
        )
        assert client.recv(12) == b"HTTP/1.1 401"


def test_a_connection_is_not_trusted_for_its_last_key(server):
    with closing(server.connect()) as connection:
        for headers, expected in [({}, 401), (bearer(KEYS[0]), 200), ({}, 401)]:
            connection.request("POST", "/generate", json.dumps(BODY), headers)
            response = connection.getresponse()
            response.read()
            assert (response.status, response.will_close) == (expected, False)


@pytest.mark.parametrize(
    ("flags", "env", "file", "words"),
    [
        (["--api-key", ""], {}, None, "must not be empty"),
        (["--api-key", " "], {}, None, "from 1 to 1024"),
        ([], {"GANNET_API_KEY": ""}, None, "GANNET_API_KEY: must not be empty"),
        ([], {"GANNET_API_KEY_FILE": ""}, None, "must not be empty"),
        (["--api-key", "Zq81", "Zq82"], {}, None, "takes one key"),
        (["--api-key", "Zq8" * 400], {}, None, "from 1 to 1024"),
        (["--api-key-file", "Zq81"], {}, None, "No such file"),
        ([], {}, b"\r\n# none yet\n", "holds no key"),
        ([], {}, b"Zq81\r\nBearer Zq82\r\n", "line 2"),
        ([], {}, b'"Zq81"\n', "double quote"),
        ([], {}, "Zq81".encode("utf-16"), "UTF-16"),
        (["--cors-origins", "app.example"], {}, None, '"app.example" is neither'),
        (["--cors-origins", "https://*.example"], {}, None, "wildcard"),
        (["--cors-origins", f"{SITE}/chat"], {}, None, "no path"),
        (["--cors-origins", ","], {}, None, "no origin"),
    ],
)
def test_a_mistake_stops_the_start(tmp_path, flags, env, file, words):
    if file is not None:
        (tmp_path / "keys").write_bytes(file)
        flags = ["--api-key-file", tmp_path / "keys"]
    result = run_gannet("--model", tmp_path, "--port", 0, *flags, env=env)
    assert result.returncode == 2
    assert words in result.stderr
    assert "Zq8" not in result.stderr


def test_a_key_of_the_wrong_type_is_not_repeated(tmp_path):
    (tmp_path / "options.json").write_text('{"api_key": 918273645}')
    result = run_gannet("--config", tmp_path / "options.json")
    assert result.returncode == 2
    assert result.stderr.endswith("api_key must be a string\n")


def test_preflight_needs_no_key(server):
    status, headers, _ = server.request("OPTIONS", "/generate", None, PREFLIGHT | {"Origin": SITE})
    assert (status, headers["Access-Control-Allow-Origin"]) == (204, SITE)
    assert headers["Access-Control-Allow-Headers"] == PREFLIGHT["Access-Control-Request-Headers"]
    assert "POST" in headers["Access-Control-Allow-Methods"]
    assert "Origin" in headers["Vary"]


@pytest.mark.parametrize("path", ["/generate", "/generate_stream"])
@pytest.mark.parametrize(("key", "expected"), [(KEYS[0], 200), ("wrong", 401)])
def test_an_allowed_page_reads_replies_and_errors(server, path, key, expected):
    status, headers, _ = server.request("POST", path, BODY, bearer(key) | {"Origin": SITE})
    assert (status, headers["Access-Control-Allow-Origin"]) == (expected, SITE)
    assert "X-Request-Id" in headers["Access-Control-Expose-Headers"]


@pytest.mark.parametrize("origin", [f"{SITE}.test", "http://localhost:3001", "null", ""])
def test_other_origins_get_nothing(server, origin):
    for method in ("OPTIONS", "GET"):
        headers = server.request(method, "/health", None, PREFLIGHT | {"Origin": origin})[1]
        assert cors_headers(headers) == []
        assert "Origin" in headers["Vary"]


@pytest.mark.parametrize(("flags", "allowed"), [([], None), (["--cors-origins", "*"], "*")])
def test_cors_off_and_for_all(model, flags, allowed):
    with Server(model, "--device", "cpu", "--threads", 1, *flags) as server:
        status, headers, _ = server.request("OPTIONS", "/", None, PREFLIGHT | {"Origin": SITE})
        assert status == (204 if allowed else 403)
        assert headers["Access-Control-Allow-Origin"] == allowed
        assert ("Vary" in headers) == bool(allowed)


@pytest.mark.parametrize(
    ("sent", "is_kept"),
    [
        ("6f1e0c52-7a3b-4a51-9d0e-2b8c6a1f9e34", True),
        ("a" * 64, True),
        ("a" * 65, False),
        ('x" status=200', False),
        ("", False),
    ],
)
def test_a_plain_request_id_is_kept(server, sent, is_kept):
    used = server.request("POST", "/generate", BODY, {"X-Request-Id": sent})[1]["X-Request-Id"]
    assert (used == sent) == is_kept
    server.wait_for_log(f"id={used} ")
