"""Object stores for the tests: an S3 server on the loopback, and a folder that behaves as a mounted bucket."""

import contextlib
import errno
import io
import logging
import os
import socket
import sys
import threading
import uuid
from typing import NamedTuple

BUCKET = "made-up-bucket"
KEY, SECRET = "made-up-key", "made-up/secret"


class Request(NamedTuple):
    method: str
    path: str
    query: str
    key: str  # of the client, which tells the ranks apart


def use_s3(port):
    """In this process and its children, `s3://` is the server on that port, and no client looks anywhere else."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_S3")) or "proxy" in name.lower()]:
        del os.environ[name]
    os.environ.update(
        AWS_ENDPOINT_URL=f"http://127.0.0.1:{port}",
        AWS_ACCESS_KEY_ID=f"{KEY}-{os.environ.get('RANK', 0)}",
        AWS_SECRET_ACCESS_KEY=SECRET,
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    )


class S3Server:
    """moto's, in a thread, with one bucket. Its objects outlive `stop`, as a real server's do.

    `before(request)` may sleep, or return the status of an error to answer with. `after(request)` runs when a request
    has taken effect and has not been answered yet.
    """

    def __init__(self):
        from moto.server import create_backend_app

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._moto = create_backend_app("s3")
        self._lock = threading.Lock()  # moto's own lists may not change while it reads them
        self.before = self.after = lambda request: None
        self.sent = []  # each request, with the bytes of its answer
        self.port = 0
        self._server = None
        self.start()
        self._call("PUT", "")

    def start(self):
        from werkzeug.serving import make_server

        self._server = server = make_server("127.0.0.1", self.port, self._serve, threaded=True)
        server.block_on_close = False
        self.port = server.server_port
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()

    def stop(self):
        """New connections are refused, and those that are open are cut without an answer."""
        server, self._server = self._server, None
        if server:
            server.shutdown()
            server.server_close()

    def new_url(self):
        return f"s3://{BUCKET}/{uuid.uuid4().hex[:8]}"

    def names(self, url):
        """The keys below `url`, without it."""
        from xml.etree import ElementTree

        prefix = f"{url.partition(BUCKET)[2][1:]}/"
        listing = ElementTree.fromstring(self._call("GET", "", query_string={"prefix": prefix}))
        return [key.text.removeprefix(prefix) for key in listing.findall(".//{*}Key")]

    def top_names(self, url):
        return sorted({name.partition("/")[0] for name in self.names(url)})

    def get(self, url):
        return self._call("GET", url.partition(BUCKET)[2])

    def put(self, url, data):
        self._call("PUT", url.partition(BUCKET)[2], data=data)

    def _call(self, method, path, **options):
        headers = {"Authorization": f"AWS4-HMAC-SHA256 Credential={KEY}/20260101/us-east-1/s3/aws4_request"}
        with self._lock:
            answer = self._moto.test_client().open(f"/{BUCKET}{path}", method=method, headers=headers, **options)
        assert answer.status_code == 200, answer.data
        return answer.data

    def _serve(self, environ, start_response):
        key = environ.get("HTTP_AUTHORIZATION", "").partition("Credential=")[2].partition("/")[0]
        request = Request(environ["REQUEST_METHOD"], environ["PATH_INFO"], environ["QUERY_STRING"], key)
        size = int(environ.get("CONTENT_LENGTH") or 0)
        body = environ["wsgi.input"].read(size)
        environ["wsgi.input"] = io.BytesIO(body)
        status = self.before(request)
        if len(body) == size and self._server and not status:  # S3 drops an upload that was broken off
            with self._lock:
                answer = b"".join(self._moto(environ, start_response))
            self.sent.append((request, len(answer)))
            self.after(request)
        else:
            code = {403: "AccessDenied", 503: "SlowDown"}.get(status, "InternalError")
            start_response(f"{status or 500} {code}", [("Content-Type", "application/xml")])
            answer = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
        if not self._server:
            with contextlib.suppress(OSError):
                environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
        return [answer]


def mount_bucket(folder, deletes=True):
    """Nothing in `folder` can be renamed, and no file opened for writing a second time. It cannot be undone."""

    def inside(path):
        return isinstance(path, str | os.PathLike) and os.fspath(path).startswith(str(folder))

    def refuse(event, arguments):
        if event == "os.rename" and inside(arguments[0]):
            raise OSError(errno.ENOSYS, "Function not implemented")
        if event == "shutil.rmtree" and inside(arguments[0]) and not deletes:
            raise OSError(errno.EPERM, "Operation not permitted")
        is_writing = event == "open" and inside(arguments[0]) and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if is_writing and os.path.exists(arguments[0]):
            raise OSError(errno.EPERM, f"Operation not permitted: {arguments[0]}")

    sys.addaudithook(refuse)
