"""A mock of S3 on loopback (moto), behind a link that can be throttled, held, or made to refuse uploads."""

import http.client
import logging
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import boto3
from moto.server import ThreadedMotoServer

_REFUSAL = b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"


class S3Mock:
    """Give `environment` to a process that is to use it. `client` goes to the mock directly."""

    def __init__(self):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._moto = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        self._moto.start()
        self.target = self._moto.get_host_and_port()
        self.bytes_per_s = float("inf")
        self.uploads_flow = threading.Event()
        self.uploads_flow.set()
        self.num_refusals = 0
        """How many of the next uploads of tensors are refused."""
        self._link = ThreadingHTTPServer(("127.0.0.1", 0), _Link)
        self._link.mock = self
        threading.Thread(target=self._link.serve_forever, args=(0.05,), daemon=True).start()
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._link.server_port}",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "no_proxy": "127.0.0.1",
        }
        self.client = boto3.client(
            "s3",
            endpoint_url=f"http://127.0.0.1:{self.target[1]}",
            aws_access_key_id="dummy",
            aws_secret_access_key="dummy",
            region_name="us-east-1",
        )

    def steps(self, bucket):
        """Those that have a manifest."""
        keys = [item["Key"] for item in self.client.list_objects_v2(Bucket=bucket).get("Contents", [])]
        return sorted(int(key.split("step-")[1][:8]) for key in keys if key.endswith("checkpoint.json"))

    def close(self):
        self.uploads_flow.set()
        self._link.shutdown()
        self._link.server_close()
        self._moto.stop()


class _Link(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def forward(self):
        mock = self.server.mock
        is_upload = self.command == "PUT" and ".safetensors" in self.path
        if is_upload:
            mock.uploads_flow.wait()
        body = self._read_slowly(int(self.headers.get("Content-Length", 0)), mock.bytes_per_s)
        if is_upload and mock.num_refusals > 0:
            mock.num_refusals -= 1
            return self._reply(403, {"Content-Length": str(len(_REFUSAL))}, _REFUSAL)
        del self.headers["Expect"]
        connection = http.client.HTTPConnection(*mock.target)
        connection.request(self.command, self.path, body, dict(self.headers))
        response = connection.getresponse()
        self._reply(response.status, dict(response.getheaders()), response.read())
        connection.close()

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    def _read_slowly(self, size, bytes_per_s):
        start = time.monotonic()
        body = bytearray()
        while len(body) < size and (data := self.rfile.read(min(size - len(body), 1 << 16))):
            body += data
            time.sleep(max(0, start + len(body) / bytes_per_s - time.monotonic()))
        return bytes(body)

    def _reply(self, status, headers, body):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
