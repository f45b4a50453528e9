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
DOCUMENT = ["**bo", "ld**\n```sh\n<b>", "*a*\n``", "`\n[go](javascript:ran=1)"]
CALLS = [
    '<tool_call>{"name":"tide","arguments":{"port":',
    '"<b>Oban"}}</tool_call>',
    '<tool_call>{"name":"now","arguments":{}}</tool_call>',
]
KEY = "s3cret'$key"
# The prompt ends as the last message does, so that the message chooses the scripted reply.
TEMPLATE = """{# <think> </think> #}
{%- if tools %}{{ tools | tojson }}<tool_call>{"name": "", "arguments": {}}</tool_call>{% endif -%}
{%- for message in messages -%}
{%- if message.content == "refuse" %}{{ raise_exception("<b>not that</b>") }}{% endif -%}
{%- for call in message.tool_calls or [] -%}
<tool_call>{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson -}}
}</tool_call>
{%- endfor -%}
{{ message.content }}
{%- endfor %}"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    words = ["ab", "cd", "<think>", "hmm<i>", "</think>", "done", "oops"]
    script = Script(words=[*words, *MARKUP, *DOCUMENT, *CALLS])
    script.chain("A", "ab", "cd", b"\xe2", b"\x82", b"\xac")
    script.chain("H", *MARKUP)
    script.chain("T", "<think>", "hmm<i>", "</think>", "done")
    script.chain("L", "x", "\n", "x")
    script.chain("M", *DOCUMENT)
    script.chain("C", *CALLS)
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
    assert not page.on("details", "open")
    page.click("summary")
    assert page.on("details", "open")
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
    assert page.on(":is(.asked, .answer p, #error, #curl) *", "tagName") is None
    assert page.evaluate("window.ran") is None


def test_a_chat_is_markdown_and_its_history_and_a_completion_are_not(page):
    ask(page, "M")
    assert page.on(".answer", "innerHTML") == (
        '<p><strong>bold</strong></p><pre data-label="sh"><code>&lt;b&gt;*a*</code></pre>'
        "<p>[go](javascript:ran=1)</p>"
    )
    ask(page, "**A")
    assert last_body(page)["messages"][1]["content"] == "".join(DOCUMENT)
    page.click("[value=completion]")
    assert ask(page, "M") == "".join(DOCUMENT)


def render(page, text, member="innerHTML"):
    script = f"const node = make('div'); showMarkdown(node, {json.dumps(text)}); node.{member}"
    return page.evaluate("{" + script + "}")


def test_markdown_has_its_usual_parts(page):
    cell = '<t{0} style="text-align: {1};">{2}</t{0}>'.format
    for text, html in {
        "# A *b*\n---": "<h2>A <em>b</em></h2><hr>",
        "*a **b** c* ~~d~~": "<p><em>a <strong>b</strong> c</em> <del>d</del></p>",
        "***a***": "<p><strong><em>a</em></strong></p>",
        "__b__ `*c*`": "<p><strong>b</strong> <code>*c*</code></p>",
        "2 * 3 * a_b_c \\*d\\*": "<p>2 * 3 * a_b_c *d*</p>",
        "3. a\n   - b\n\n4. c": '<ol start="3"><li><p>a</p><ul><li><p>b</p></li></ul></li>'
        "<li><p>c</p></li></ol>",
        "> a\r\n> b\r\n\r\nc": "<blockquote><p>a\nb</p></blockquote><p>c</p>",
        "````\n```\n  # open": "<pre><code>```\n  # open</code></pre>",
        "a|b\n-|-:\n1|2\\|": f"<table><tr>{cell('h', 'start', 'a')}{cell('h', 'end', 'b')}</tr>"
        f"<tr>{cell('d', 'start', 1)}{cell('d', 'end', '2|')}</tr></table>",
    }.items():
        assert render(page, text) == html


def test_only_web_and_mail_addresses_become_links_and_nothing_is_loaded(page):
    links = "querySelectorAll('p *').values().map(a => [a.tagName, a.href, a.rel]).toArray()"
    targets = ["javascript:ran=1", "JaVaScRiPt:ran(1)", "\x01javascript:ran=1", "java&#115;cript:1"]
    targets += ["data:text/html,x", "vbscript:x", "file:///a", "blob:x", "/ui"]
    for target in targets:
        assert render(page, f"[a]({target}) ![b]({target}) <{target}>", links) == []
    text = '![a](https://a.invalid/"onclick=ran=1) [b](mailto:b@a.invalid) http://a.invalid/c.'
    hrefs = ["https://a.invalid/%22onclick=ran=1", "mailto:b@a.invalid", "http://a.invalid/c"]
    assert render(page, text, links) == [["A", href, "noopener noreferrer"] for href in hrefs]
    assert render(page, '```"><img/src=x>\n', "querySelectorAll('*').length") == 2
    assert not any("a.invalid" in each["url"] for each in requests(page))


def test_deep_or_unclosed_markdown_keeps_its_text(page):
    for piece in ("> ", "- ", "*a ", "[a](", "a`", "_", "|"):
        assert render(page, piece * 5000 + "end", "textContent").endswith("end")


def test_tool_calls_are_shown_and_their_results_go_back(page):
    page.fill("#tools", "[{")
    start(page, "C")
    assert page.text("#chat") == ""
    tools = [{"type": "function", "function": {"name": name}} for name in ("tide", "now")]
    page.fill("#tools", json.dumps(tools))
    ask(page, "C")
    shown = page.evaluate(
        "[...document.querySelectorAll('.call')].map(pre => [pre.dataset.label, pre.textContent])"
    )
    assert [(label, json.loads(text)) for label, text in shown] == [
        ("Call to tide", {"port": "<b>Oban"}),
        ("Call to now", {}),
    ]
    assert page.text("#input-name") == "Result of tide"
    start(page, "high")
    assert page.text("#input-name") == "Result of now"
    assert ask(page, "A") == "abcd€"
    assert page.text("#input-name") == "Message"
    _, called, *results = last_body(page)["messages"]
    assert results == [
        {"role": "tool", "tool_call_id": call["id"], "content": content}
        for call, content in zip(called["tool_calls"], ["high", "A"], strict=True)
    ]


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
    for name in ["GANNET_API_KEY", "API_KEY"]:
        assert run_shell(line, **{name: KEY}).endswith("data: [DONE]\n\n")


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
