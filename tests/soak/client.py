"""An HTTP client on one epoll loop, cheap enough to overload a server that shares its cores."""

import heapq
import itertools
import math
import re
import select
import socket
import struct
import time

MOST_IDLE = 128
PATIENCE_S = 60
SLOW_BYTES, SLOW_PAUSE_S = 2048, 0.01
CONTENT_LENGTH = re.compile(rb"\r\nContent-Length: (\d+)")
LAST_CHUNK = b"\r\n0\r\n\r\n"


class Call:
    """A request and what has come of it. `on_end` gets it once, with `ending` set to "whole",
    "left" if the client hung up, "cut" if the server did, or "overdue"."""

    is_slow = False
    resets = False  # leaves with a reset, as a killed process with unread data does
    leaves_at_upload = math.inf  # after so many bytes sent
    leaves_at_reply = math.inf  # after so many bytes of the body
    leaves_after_s = math.inf

    def __init__(self, message, on_end, case=None):
        self.message, self.on_end, self.case = message, on_end, case
        self.received = bytearray()
        self.head = self.status = self.length = self.ending = None

    def take(self, data):
        """Returns whether the reply is whole."""
        self.received += data
        if self.head is None:
            head, found, rest = self.received.partition(b"\r\n\r\n")
            if not found:
                return False
            self.head, self.status, self.received = bytes(head), int(head[9:12]), rest
            length = CONTENT_LENGTH.search(head)
            self.length = length and int(length[1])
        if self.length is None:
            return self.received.endswith(LAST_CHUNK)
        return len(self.received) >= self.length

    def body(self):
        if self.length is not None:
            return bytes(self.received)
        # Events hold no carriage return, so the pieces are sizes and chunks by turns.
        return b"".join(self.received.split(b"\r\n")[1::2])


class Client:
    def __init__(self, port):
        self.port = port
        self.poller = select.epoll()
        self.calls = {}  # by descriptor
        self.idle = []
        self.timers = []
        self.order = itertools.count()
        self.end_overdue()

    def close(self):
        for connection in self.idle + [call.connection for call in self.calls.values()]:
            connection.close()
        self.poller.close()

    def count_connections(self):
        return len(self.calls) + len(self.idle)

    def after(self, seconds, action):
        heapq.heappush(self.timers, (time.monotonic() + seconds, next(self.order), action))

    def start(self, call):
        call.started = time.monotonic()
        call.connection = self.idle.pop(0) if self.idle and not call.is_slow else self.connect(call)
        self.calls[call.connection.fileno()] = call
        self.poller.register(call.connection, select.EPOLLIN)
        call.connection.sendall(call.message[: min(call.leaves_at_upload, len(call.message))])
        if call.leaves_after_s < math.inf:
            self.after(call.leaves_after_s, lambda: call.ending or self.end(call, "left"))

    def connect(self, call):
        connection = socket.socket()
        if call.is_slow:
            # Small segments keep the server's socket small too, so that its writes block.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, SLOW_BYTES)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 536)
        connection.connect(("127.0.0.1", self.port))
        return connection

    def end(self, call, ending):
        call.ending = ending
        connection = call.connection
        del self.calls[connection.fileno()]
        self.poller.unregister(connection)
        stays_open = ending == "whole" and b"Connection: close" not in call.head
        if stays_open and not call.is_slow and len(self.idle) < MOST_IDLE:
            self.idle.append(connection)
        else:
            if call.resets:
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            connection.close()
        call.on_end(call)

    def read(self, call):
        try:
            data = call.connection.recv(SLOW_BYTES if call.is_slow else 1 << 16)
        except ConnectionResetError:
            data = b""
        is_whole = call.take(data)
        if not data:
            self.end(call, "cut")
        elif call.status == 200 and len(call.received) >= call.leaves_at_reply:
            self.end(call, "left")
        elif is_whole:
            self.end(call, "whole")
        elif call.is_slow:
            self.poller.modify(call.connection, 0)
            self.after(SLOW_PAUSE_S, lambda: call.ending or self.resume(call))

    def resume(self, call):
        self.poller.modify(call.connection, select.EPOLLIN)

    def end_overdue(self):
        now = time.monotonic()
        for call in [call for call in self.calls.values() if now - call.started > PATIENCE_S]:
            self.end(call, "overdue")
        self.after(1, self.end_overdue)

    def run_until(self, is_done):
        while not is_done():
            now = time.monotonic()
            while self.timers and self.timers[0][0] <= now:
                heapq.heappop(self.timers)[2]()
            wait_s = 0 if is_done() else self.timers[0][0] - now
            # Ending one call may start another on its descriptor, so all are looked up first.
            for call in [self.calls[each] for each, _ in self.poller.poll(wait_s)]:
                self.read(call)
