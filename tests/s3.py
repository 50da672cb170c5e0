"""moto's S3 server on 127.0.0.1, behind a gate at which a test makes requests fail, and reads which were made.

Each machine has an access key of its own. The file KEY.json in the server's folder says what happens to its requests.
"""

import json
import re
import subprocess
import sys
import threading
import time
from pathlib import Path

SECRET = "made-up-secret-0123456789"
DENIED = b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"


class Server:
    def __init__(self, folder):
        self.folder = folder
        command = [sys.executable, __file__, folder]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.url = f"http://127.0.0.1:{int(self._process.stdout.readline())}"

    def close(self):
        self._process.communicate()

    def environment(self, key):
        return {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ACCESS_KEY_ID": key,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_REGION": "us-east-1",
        }

    def client(self):
        import boto3

        credentials = {"aws_access_key_id": "test", "aws_secret_access_key": SECRET}
        return boto3.client("s3", "us-east-1", endpoint_url=self.url, **credentials)

    def set_rules(self, key, **rules):
        """`down`, `read_only`, `writes_left` before it is down, or a pattern of the requests to `hold`."""
        (partial := self.folder / f"{key}.partial").write_text(json.dumps(rules))
        partial.replace(self.folder / f"{key}.json")

    def requests(self, key):
        """Such as "PUT /bucket/run/summary.json", with the query, and with "COPY" for a copy on the server."""
        log = self.folder / f"{key}.log"
        return log.read_text().splitlines() if log.exists() else []


def serve(folder):
    import logging
    import socket

    from moto.server import DomainDispatcherApplication, create_backend_app
    from werkzeug.serving import make_server

    moto, lock, writes = DomainDispatcherApplication(create_backend_app), threading.Lock(), {}

    def gate(environ, respond):
        key = re.search(r"Credential=([\w-]+)", environ["HTTP_AUTHORIZATION"])[1]
        method = "COPY" if "HTTP_X_AMZ_COPY_SOURCE" in environ else environ["REQUEST_METHOD"]
        request = f"{method} {environ['PATH_INFO']}?{environ['QUERY_STRING']}".removesuffix("?")
        with (folder / f"{key}.log").open("a") as log:
            print(request, file=log)

        def rules():
            return json.loads(path.read_text()) if (path := folder / f"{key}.json").exists() else {}

        is_write = method not in ("GET", "HEAD")
        while re.search(rules().get("hold", "^$"), request):
            time.sleep(0.02)
        writes[key] = writes.get(key, 0) + (is_write and ".claims" not in request and "writes_left" in rules())
        if rules().get("down") or writes[key] > rules().get("writes_left", writes[key]):
            environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
            raise ConnectionError
        if is_write and rules().get("read_only"):
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
            respond("403 Forbidden", [("Content-Length", str(len(DENIED)))])
            return [DENIED]
        with lock:  # S3's conditional write is atomic, and moto's is not
            return list(moto(environ, respond))

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, gate, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.port, flush=True)
    sys.stdin.read()  # until the test has ended, in whatever way


if __name__ == "__main__":
    serve(Path(sys.argv[1]))
