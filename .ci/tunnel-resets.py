#!/usr/bin/env python3
"""A connection that is reset looks the same through the example `tunnel` as it does directly.

Usage: tunnel-resets.py TUNNEL. It uses only loopback.
"""

import contextlib
import fcntl
import random
import socket
import struct
import subprocess
import sys
import termios
import threading
import time

PATIENCE = 30
ANSWER = random.Random(1).randbytes(20_000)
LONG_ANSWER = random.Random(2).randbytes(6 << 20)


@contextlib.contextmanager
def tunnel_end(*arguments):
    """Runs one end of the tunnel, and gives the port that it listens on."""
    command = [sys.argv[1], *arguments, "--listen", "127.0.0.1:0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        try:
            yield int(process.stdout.readline().rpartition(":")[2])
        finally:
            process.kill()


def answer_and_close(connection):
    """Closing with input unread resets the connection."""
    connection.recv(1, socket.MSG_PEEK)
    connection.sendall(ANSWER)


def answer_and_end(connection):
    """The answer has a proper end before the reset."""
    answer_and_close(connection)
    connection.shutdown(socket.SHUT_WR)


def answer_at_length(connection):
    """Closes once the whole answer has been acknowledged."""
    connection.recv(1, socket.MSG_PEEK)
    connection.sendall(LONG_ANSWER)
    deadline = time.monotonic() + PATIENCE
    while any(fcntl.ioctl(connection, termios.TIOCOUTQ, bytes(4))) and time.monotonic() < deadline:
        time.sleep(0.001)


def read_all(connection, pause=0):
    """Returns what came, and whether a reset ended it."""
    received = b""
    try:
        while piece := connection.recv(1 << 16):
            received += piece
            time.sleep(pause)
    except ConnectionResetError:
        return received, True
    return received, False


def ask(connection):
    connection.sendall(b"question")
    return read_all(connection)


def ask_at_length(connection):
    """The reset comes while this is still sending, and is then reported to the send."""
    with contextlib.suppress(ConnectionError):
        connection.sendall(bytes(8 << 20))
    return read_all(connection)[0]


def ask_and_read_slowly(connection):
    connection.sendall(b"question")
    return read_all(connection, pause=0.005)


def send_and_abort(connection):
    """Waits until the other side is there, and then resets the connection straight after sending."""
    connection.recv(1)
    connection.sendall(ANSWER)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def converse(listener, port, client, target):
    """Runs `client` and `target` at the two ends of a connection to `port`, and returns their results."""
    results = [None, None]

    def serve():
        with listener.accept()[0] as connection:
            connection.settimeout(PATIENCE)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            results[1] = target(connection)

    server = threading.Thread(target=serve)
    server.start()
    with socket.create_connection(("127.0.0.1", port), PATIENCE) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        results[0] = client(connection)
    server.join()
    return results


def crowd(listener, port):
    """Returns whether 256 connections at once are served, one more is refused, and a later one is served."""
    with contextlib.ExitStack() as stack:
        for _ in range(256):
            stack.enter_context(socket.create_connection(("127.0.0.1", port), PATIENCE))
            stack.enter_context(listener.accept()[0])
        with socket.create_connection(("127.0.0.1", port), PATIENCE) as extra:
            is_refused = read_all(extra) == (b"", True)
    time.sleep(1)
    return is_refused and converse(listener, port, ask, answer_and_end) == [(ANSWER, False), None]


CASES = [
    ("the target answers and closes", 100, ask, answer_and_close, [(ANSWER, True), None]),
    ("the target ends its answer first", 100, ask, answer_and_end, [(ANSWER, False), None]),
    ("the client is still sending", 30, ask_at_length, answer_and_close, [ANSWER, None]),
    ("the client reads slowly", 3, ask_and_read_slowly, answer_at_length, [(LONG_ANSWER, True), None]),
    ("the client sends and aborts", 100, send_and_abort, ask, [None, (ANSWER, True)]),
]


def main():
    is_right = True
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(PATIENCE)
        direct = listener.getsockname()[1]
        with (
            tunnel_end("serve", "--target", f"127.0.0.1:{direct}") as far,
            tunnel_end("connect", "--to", f"127.0.0.1:{far}") as near,
        ):
            for name, rounds, client, target, expected in CASES:
                counts = [
                    sum(converse(listener, port, client, target) == expected for _ in range(rounds))
                    for port in (direct, near)
                ]
                print(f"{name}: of {rounds}, {counts[0]} are right directly and {counts[1]} through the tunnel")
                is_right &= counts == [rounds, rounds]
            is_refused = crowd(listener, near)
            print(f"a connection too many is refused: {is_refused}")
    sys.exit(not (is_right and is_refused))


main()
