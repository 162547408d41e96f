"""A loopback relay that emulates the bandwidth and the latency of S3."""

import fcntl
import os
import socket
import socketserver
import threading
import time
from contextlib import suppress

BYTES_PER_SECOND = 80e6  # per connection and direction
RESPONSE_DELAY_SECONDS = 0.020
_SPLICE_BYTES = 1 << 20
_MAX_BURST_SECONDS = 0.005  # compensates for late wake-ups, and bounds an idle connection's burst


class Relay(socketserver.ThreadingTCPServer):
    """Forwards HTTP/1.1 connections to a loopback port, and counts the completed requests."""

    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, upstream_port: int) -> None:
        super().__init__(("127.0.0.1", 0), _ConnectionHandler)
        self.upstream_port = upstream_port
        self.request_count = 0
        self.counter_lock = threading.Lock()


class _ConnectionHandler(socketserver.BaseRequestHandler):
    server: Relay
    is_response_pending = False

    def handle(self) -> None:
        with socket.create_connection(("127.0.0.1", self.server.upstream_port)) as upstream:
            sender_thread = threading.Thread(
                target=self._forward_bytes, args=(self.request, upstream), daemon=True
            )
            sender_thread.start()
            self._forward_bytes(upstream, self.request)
            sender_thread.join()

    def _forward_bytes(self, source: socket.socket, destination: socket.socket) -> None:
        pipe_out, pipe_in = os.pipe()
        with suppress(PermissionError):  # over the user's quota of pipe memory, each splice is smaller
            fcntl.fcntl(pipe_in, fcntl.F_SETPIPE_SZ, _SPLICE_BYTES)
        destination.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        send_at = 0.0
        try:
            while head := source.recv(len(b"HTTP/1.1 100"), socket.MSG_PEEK):
                if source is self.request:
                    self.is_response_pending = True
                elif self.is_response_pending and head.startswith(b"HTTP/1."):
                    self._delay_response(is_final=not head.endswith(b"100"))
                pending_bytes = os.splice(source.fileno(), pipe_in, _SPLICE_BYTES)
                send_at = (
                    max(send_at, time.monotonic() - _MAX_BURST_SECONDS) + pending_bytes / BYTES_PER_SECOND
                )
                time.sleep(max(0.0, send_at - time.monotonic()))
                while pending_bytes:
                    pending_bytes -= os.splice(pipe_out, destination.fileno(), pending_bytes)
        except ConnectionError:
            pass  # either peer may disconnect; the shutdown below notifies the other
        finally:
            os.close(pipe_out)
            os.close(pipe_in)
            with suppress(OSError):
                destination.shutdown(socket.SHUT_RDWR)

    def _delay_response(self, *, is_final: bool) -> None:
        # "100 Continue" costs a round trip as well, but the final response is still pending.
        if is_final:
            self.is_response_pending = False
            with self.server.counter_lock:
                self.server.request_count += 1
        time.sleep(RESPONSE_DELAY_SECONDS)
