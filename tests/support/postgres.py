"""A line to Postgres that can fail, and a look into its tables."""

import contextlib
import socket
import threading

import psycopg


def sql(url, query, *values):
    with psycopg.connect(url.partition("&lease=")[0], autocommit=True) as line:
        cursor = line.execute(query, values or None)
        return cursor.fetchall() if cursor.description else None


class Line:
    """It passes bytes on, except while it is cut."""

    def __init__(self, postgres, url):
        self._port, self._listener = postgres.port, socket.create_server(("127.0.0.1", 0))
        self.url = url.replace(f":{postgres.port}/", f":{self._listener.getsockname()[1]}/")
        self._ends, self.is_cut, self.deaf = [], False, False
        self.fault = lambda message: None
        """Given each message to the server, it may return what is to befall it."""
        self.late = []

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.cut()
        _close(self._listener)

    def cut(self):
        self.is_cut = True
        while self._ends:
            _close(self._ends.pop())

    def mend(self):
        self.is_cut = False

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                if self.is_cut:
                    near.close()
                    continue
                far = socket.create_connection(("127.0.0.1", self._port))
                self._ends += near, far
                for end in near, far:
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
                for target in self._forth, self._back:
                    threading.Thread(target=target, args=(near, far), daemon=True).start()

    def _forth(self, near, far):
        with contextlib.suppress(OSError):
            while message := near.recv(2**20):
                match self.fault(message):
                    case "lose its reply":
                        _close(near)
                        return far.sendall(message)
                    case "delay it":
                        self.late.append(lambda message=message: far.sendall(message))
                        return _close(near)
                    case "lose it":
                        break
                far.sendall(message)
        _close(near)
        return _close(far)

    def _back(self, near, far):
        with contextlib.suppress(OSError):
            while message := far.recv(2**20):
                if not (self.deaf and message.startswith(b"A")):  # A notification.
                    near.sendall(message)


def _close(end):
    with contextlib.suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
    end.close()
