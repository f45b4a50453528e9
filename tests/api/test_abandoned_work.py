"""What a worker does for a request ends when its client leaves."""

from contextlib import closing
from pathlib import Path

import pytest

from harness import Server, wait_until
from scripted import api_script

ENDLESS_TEMPLATE = "{% for m in range(1000) %}" * 5 + "{% endfor %}" * 5


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = api_script().save(tmp_path_factory.mktemp("scripted"))
    (model / "chat_template.jinja").write_text(ENDLESS_TEMPLATE)
    with Server(model, "--device", "cpu", "--threads", 1) as server:
        yield server


def read_threads(server, name):
    return [path.read_text() for path in Path(f"/proc/{server.process.pid}").glob(f"task/*/{name}")]


def processor_ns(server):
    return sum(int(text.split()[0]) for text in read_threads(server, "schedstat"))


def is_asleep(server):
    return all(text.rpartition(")")[2].split()[0] == "S" for text in read_threads(server, "stat"))


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/generate", {"messages": [{"role": "user", "content": "A"}]}),
        ("/tokenize", {"prompt": "a " * 2_000_000}),
    ],
    ids=["rendering", "tokenizing"],
)
def test_work_ends_with_its_client(server, path, body):
    start = processor_ns(server)
    server.request("POST", path, body)
    whole = processor_ns(server) - start
    with closing(server.send("POST", path, body)):
        wait_until(lambda: processor_ns(server) - start > whole * 1.2, "the work to be under way")
    left = processor_ns(server)
    wait_until(lambda: is_asleep(server), "the work to end")
    assert processor_ns(server) - left < whole / 3
