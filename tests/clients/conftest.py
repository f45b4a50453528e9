"""Two servers for the clients: a scripted model for exact replies, and the default model."""

import socket

import pytest

from harness import Server
from scripted import Script

# It ends with the last message, whose last character so chooses the reply.
TEMPLATE = (
    "{# A reply may hold <think></think>. #}{{ tools | tojson if tools }}"
    "{% for message in messages %}[{{ message.role }}]{{ message.content or '' }}"
    "{% for call in message.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>"
    "{% endfor %}{% endfor %}"
)
REPLIES = {
    "?": ["Gannets", "Ġdive", "Ġfor", "Ġfish"],
    ":": [
        "<tool_call>Ċ",
        '{"name":Ġ"weather",Ġ',
        '"arguments":Ġ{"city":',
        '"Oslo"}}',
        "Ċ</tool_call>",
    ],
    "!": ["<think>", "Hmm", "</think>", "Yes"],
    "}": ["Clear", "Ġskies"],
}


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    script = Script(words=[word for reply in REPLIES.values() for word in reply])
    for cue, reply in REPLIES.items():
        script.chain(cue, *reply)
    script.branch("#", {"0": 22.0, "1": 21.5, "2": 21.0, "3": 20.5})
    script.chain("~", "^")
    script.poison("^")
    folder = script.save(tmp_path_factory.mktemp("scripted"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    with Server(folder, "--device", "cpu", "--threads", 1) as server:
        yield server
        server.wait_for_idle()


@pytest.fixture(scope="session")
def trained():
    with Server(None, "--device", "cpu") as server:
        yield server
        server.wait_for_idle()


@pytest.fixture(scope="session", autouse=True)
def stay_on_loopback():
    look_up = socket.getaddrinfo

    def look_up_loopback(host, *arguments, **options):
        assert host in ("127.0.0.1", b"127.0.0.1"), f"a client tried to reach {host}"
        return look_up(host, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "127.0.0.1")
        patch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
        patch.setenv("OTEL_SDK_DISABLED", "true")
        patch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        patch.setattr(socket, "getaddrinfo", look_up_loopback)
        yield
