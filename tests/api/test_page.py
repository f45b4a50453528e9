"""The page at /ui, in headless Chromium, against the real binary."""

import json
import re
import shutil
import subprocess
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from browser import PROGRAM, SHIFT, Browser
from harness import TIMEOUT_S, Server, environment, wait_until
from scripted import Script

pytestmark = pytest.mark.skipif(not shutil.which(PROGRAM), reason=f"{PROGRAM} is not installed")

MARKUP = ["<img/src=x/onerror=window.ran=1>", "<script>window.ran=1</script>", "</span>&amp;<b>"]
KEY = "s3cret'$key"
# The prompt ends as the last message does, so that the message chooses the scripted reply.
TEMPLATE = """{# <think> </think> #}
{%- for message in messages -%}
{%- if message.content == "refuse" %}{{ raise_exception("<b>not that</b>") }}{% endif -%}
{{ message.content }}
{%- endfor %}"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    script = Script(words=["ab", "cd", "<think>", "hmm<i>", "</think>", "done", "oops", *MARKUP])
    script.chain("A", "ab", "cd", b"\xe2", b"\x82", b"\xac")
    script.chain("H", *MARKUP)
    script.chain("T", "<think>", "hmm<i>", "</think>", "done")
    script.chain("L", "x", "\n", "x")
    script.chain("N", "oops")
    script.poison("oops")
    folder = script.save(tmp_path_factory.mktemp("model"), context=200_000)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def server(model):
    with Server(model, "--threads", 1, "--kv-tokens", 200_000) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    with Browser() as browser:
        browser.resize(1000, 700)
        yield browser


@pytest.fixture
def page(browser, server):
    browser.open(f"{server.url}/ui")
    # Autofocus comes with the first frame, and is logged as blocked if a test gets ahead of it.
    wait_until(lambda: browser.evaluate("document.activeElement.id") == "input", "the focus")
    yield browser
    assert browser.reported("Runtime.exceptionThrown") == []


@pytest.fixture
def proxy(server):
    """The URL of a proxy that serves the server under a prefix, and wants KEY but for the page."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            path = self.path.removeprefix("/llm")
            status, headers, reply = 401, {"Content-Type": "text/plain"}, b"who are you?"
            is_known = self.headers["Authorization"] == f"Bearer {KEY}"
            if path != self.path and (is_known or path == "/ui"):
                status, headers, reply = server.request(self.command, path, body)
            self.send_response(status)
            self.send_header("Content-Type", headers["Content-Type"])
            self.end_headers()
            self.wfile.write(reply)

        do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{listener.server_port}/llm"
        listener.shutdown()


def start(page, text):
    page.fill("#input", text)
    page.press("Enter")


def wait_for_end(page):
    wait_until(lambda: page.on("#stop", "disabled"), "the reply to end")


def ask(page, text):
    start(page, text)
    wait_for_end(page)
    return page.text(".answer")


def requests(page):
    return [event["request"] for event in page.reported("Network.requestWillBeSent")]


def last_body(page):
    return json.loads([each for each in requests(page) if each["method"] == "POST"][-1]["postData"])


def run_shell(line, **variables):
    env = environment({"no_proxy": "*"} | variables)
    return subprocess.check_output(["sh", "-c", line], env=env, text=True, timeout=TIMEOUT_S)


def test_a_chat_keeps_its_history_until_cleared(page, server):
    page.fill("#system", "Be brief.")
    assert ask(page, "A") == "abcd€"
    assert re.fullmatch(r"6 tokens ·.* first token in \d+ ms · finished", page.text("#chat .note"))
    assert page.on("details", "hidden")

    assert ask(page, "T") == "done"
    assert (page.text(".reasoning"), page.on("details", "hidden")) == ("hmm<i>", False)
    ask(page, "A")
    said = [(message["role"], message["content"]) for message in last_body(page)["messages"]]
    assert said == [
        ("system", "Be brief."),
        ("user", "A"),
        ("assistant", "abcd€"),
        ("user", "T"),
        ("assistant", "done"),
        ("user", "A"),
    ]

    page.click("#clear")
    assert page.text("#chat") == ""
    ask(page, "A")
    assert len(last_body(page)["messages"]) == 2
    assert all(each["url"].startswith((server.url, "data:")) for each in requests(page))
    assert page.reported("Log.entryAdded") == []


def test_a_completion_sends_every_control(page):
    controls = {"temperature": 0.5, "max_tokens": 5, "top_p": 0.9, "top_k": 3, "min_p": 0.1}
    controls |= {"repetition_penalty": 1.1, "seed": 2**53 - 1}
    page.click("[value=completion]")
    for name, value in controls.items():
        page.fill(f"#{name}", str(value))
    assert ask(page, "L") == "x\nx\nx"
    assert last_body(page).items() >= (controls | {"prompt": "L"}).items()
    assert page.text("#completion .note").endswith("reached the token limit")

    page.fill("#stop-text", r"\n")
    assert ask(page, "L") == "x"


def test_markup_stays_text(page):
    assert ask(page, "<i>H") == "".join(MARKUP)
    assert page.text(".asked") == "<i>H"
    ask(page, "refuse")
    assert "<b>not that</b>" in page.text("#error")
    assert page.on(":is(.asked, .answer, #error, #curl) *", "tagName") is None
    assert page.evaluate("window.ran") is None


def test_the_curl_line_repeats_the_request(page):
    ask(page, "it's \"$HOME\" `id` $(id) \\ '\\'' !! é😀\n\tA")
    line = page.text("#curl")
    assert json.loads(run_shell('curl() { shift 5; printf %s "$1"; }\n' + line)) == last_body(page)
    *events, done = run_shell(line).replace("data: ", "").split("\n\n")[:-1]
    choices = [choice for event in events for choice in json.loads(event)["choices"]]
    assert "".join(choice["delta"].get("content") or "" for choice in choices) == "abcd€"
    assert done == "[DONE]"


@pytest.mark.parametrize("how", ["button", "key"])
def test_stopping_cancels_the_request_and_keeps_its_text(page, server, how):
    page.fill("#max_tokens", "190000")
    start(page, "L")
    wait_until(lambda: "tokens/s" in page.text("#chat .note"), "a rate")
    if how == "button":
        page.click("#stop")
    else:
        page.press("Escape")
    wait_for_end(page)
    server.wait_for_idle()
    assert page.text("#chat .note").endswith("stopped")
    assert page.text(".answer").startswith("x\n")
    assert page.text("#error") == ""


def test_the_header_shows_the_load_and_then_a_lost_server(browser, model):
    endless = {"inputs": "L", "max_tokens": 190_000}
    with Server(model, "--threads", 1, "--kv-tokens", 200_000, "--max-batch", 1) as server:
        with (
            closing(server.send("POST", "/generate", endless)),
            closing(server.send("POST", "/generate", endless)),
        ):
            wait_until(lambda: server.health()["kv_pages_held"] > 0, "a request to run")
            browser.open(f"{server.url}/ui")
            wait_until(lambda: browser.text("#queue") == "1 running · 1 waiting", "the queue")
            assert re.fullmatch(r"[1-9]\d* of 3125 pages", browser.text("#kv-pages"))
            assert browser.on("#kv-meter", "value") > 0
        assert model.name in browser.text("#model")

        browser.fill("#max_tokens", "190000")
        start(browser, "L")
        wait_until(lambda: browser.text(".answer"), "a token")
        server.expected_exit = -9
        server.process.kill()
        wait_for_end(browser)
    assert "the connection closed before the reply ended" in browser.text("#error")
    wait_until(lambda: browser.text("#queue") == "the server cannot be reached", "the next poll")


@pytest.mark.parametrize("width", [320, 600, 1000])
def test_the_headers_arrival_moves_no_control(page, width):
    wait_until(lambda: page.text("#model"), "the header")
    page.resize(width, 700)
    # One script, so that no poll comes between its parts.
    full, empty = page.evaluate("""(() => {
        const place = () => document.querySelector("[value=completion]").getBoundingClientRect();
        element("model").textContent = "organisation/model ".repeat(20);
        const full = place();
        element("model").textContent = element("queue").textContent = "";
        element("kv").hidden = true;
        return [full.toJSON(), place().toJSON()];
    })()""")
    page.resize(1000, 700)
    assert full == pytest.approx(empty, abs=0.5)


def test_errors_name_their_cause(page):
    page.fill("#max_tokens", "9999999999")
    assert ask(page, "A") is None
    assert re.search(r"9999999999.*\(400\)", page.text("#error"))
    assert page.on("#input", "value") == "A"

    page.fill("#max_tokens", "9")
    assert ask(page, "N") == "oops"
    assert "finite" in page.text("#error")
    assert page.text("#chat .note").endswith("failed")
    ask(page, "A")
    assert page.text("#error") == ""


def test_behind_a_proxy_with_a_prefix_and_a_key(browser, proxy):
    browser.open(f"{proxy}/ui")
    ask(browser, "A")
    assert browser.text("#error") == "Error: who are you? (401)"
    browser.fill("#key", KEY)
    assert ask(browser, "A") == "abcd€"
    assert all(each["url"].startswith((proxy, "data:")) for each in requests(browser))
    line = browser.text("#curl")
    assert "s3cret" not in line
    assert run_shell(line, API_KEY=KEY).endswith("data: [DONE]\n\n")


def test_keyboard_labels_colours_and_narrow_screens(page):
    page.fill("#input", "w" * 300)
    page.press("Enter", SHIFT)
    assert page.on("#input", "value") == "w" * 300 + "\n"
    page.call("Input.insertText", text="A")
    page.press("Tab")
    page.press("Enter")
    wait_for_end(page)
    assert page.text(".asked") == "w" * 300 + "\nA"

    fields = "[...document.querySelectorAll('input, textarea, meter')]"
    assert all(page.evaluate(f"{fields}.map(field => field.labels[0]?.textContent.trim())"))

    backgrounds = set()
    for scheme in ("dark", "light"):
        page.prefer(scheme)
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2

    page.resize(320, 600)
    overflows = [
        page.on(part, "scrollWidth") - page.on(part, "clientWidth") for part in ("html", "#chat")
    ]
    page.resize(1000, 700)
    assert overflows == [0, 0]
