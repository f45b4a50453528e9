"""Drives headless Chromium through the DevTools protocol on a pipe, which needs no library."""

import json
import socket
import subprocess
import tempfile

from harness import TIMEOUT_S

PROGRAM = "chromium-headless-shell"  # starts in a fifth of the full browser's time
FLAGS = [
    "--remote-debugging-pipe",
    "--no-sandbox",  # which root cannot use; only our own page is opened
    "--no-zygote",
    "--no-proxy-server",
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
KEY_CODES = {"Enter": 13, "Escape": 27, "Tab": 9}
SHIFT = 8


class Browser:
    """One tab. `events` gathers what the browser reports by itself."""

    def __enter__(self):
        self._profile = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        ours, theirs = socket.socketpair()
        with ours, theirs:
            # Chromium reads commands from descriptor 3 and answers on 4.
            command = ["sh", "-c", 'exec "$@" 3<&0 4>&0 </dev/null', "sh", PROGRAM, *FLAGS]
            command += [f"--user-data-dir={self._profile.name}", "about:blank"]
            self._process = subprocess.Popen(command, stdin=theirs)
            self._socket = ours.dup()
        self._socket.settimeout(TIMEOUT_S)
        self._unread = b""
        self._last_id = 0
        self._session = {}
        self.events = []
        self.call("Target.setDiscoverTargets", discover=True, filter=[{"type": "page"}])
        tab = self._wait_for_event("Target.targetCreated")["targetInfo"]["targetId"]
        self._session = self.call("Target.attachToTarget", targetId=tab, flatten=True)
        for domain in ("Page", "Runtime", "Network", "Log"):
            self.call(f"{domain}.enable")
        return self

    def __exit__(self, *_):
        self._socket.close()  # which ends the browser
        try:
            self._process.wait(TIMEOUT_S)
        finally:
            self._process.kill()
            self._profile.cleanup()

    def _read(self):
        while b"\0" not in self._unread:
            received = self._socket.recv(1 << 16)
            assert received, "Chromium has exited"
            self._unread += received
        text, self._unread = self._unread.split(b"\0", 1)
        message = json.loads(text)
        if "method" in message:
            self.events.append(message)
        return message

    def _wait_for_event(self, method):
        while not self.reported(method):
            self._read()
        return self.reported(method)[0]

    def reported(self, method):
        return [event["params"] for event in self.events if event["method"] == method]

    def call(self, method, **params):
        self._last_id += 1
        command = {"id": self._last_id, "method": method, "params": params} | self._session
        self._socket.sendall(json.dumps(command).encode() + b"\0")
        while (message := self._read()).get("id") != self._last_id:
            pass
        assert "error" not in message, message
        return message["result"]

    def open(self, url):
        # The blank page ends the last one, whose events would otherwise count as the new one's.
        for each in ("about:blank", url):
            self.events.clear()
            self.call("Page.navigate", url=each)
            self._wait_for_event("Page.loadEventFired")

    def evaluate(self, script):
        reply = self.call("Runtime.evaluate", expression=script, returnByValue=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def on(self, selector, member):
        """Evaluates a member of the last element that matches."""
        return self.evaluate(
            f"[...document.querySelectorAll({json.dumps(selector)})].at(-1)?.{member}"
        )

    def text(self, selector):
        return self.on(selector, "textContent")

    def click(self, selector):
        self.on(selector, "scrollIntoView()")
        box = self.on(selector, "getBoundingClientRect().toJSON()")
        place = {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}
        for kind in ("mousePressed", "mouseReleased"):
            self.call("Input.dispatchMouseEvent", type=kind, button="left", clickCount=1, **place)

    def fill(self, selector, text):
        self.on(selector, "focus()")
        self.on(selector, "select()")
        self.call("Input.insertText", text=text)

    def press(self, key, modifiers=0):
        names = {"key": key, "windowsVirtualKeyCode": KEY_CODES[key], "modifiers": modifiers}
        text = "\r" if key == "Enter" else ""
        self.call("Input.dispatchKeyEvent", type="keyDown", text=text, **names)
        self.call("Input.dispatchKeyEvent", type="keyUp", **names)

    def resize(self, width, height):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **size)

    def prefer(self, color_scheme):
        features = [{"name": "prefers-color-scheme", "value": color_scheme}]
        self.call("Emulation.setEmulatedMedia", features=features)
