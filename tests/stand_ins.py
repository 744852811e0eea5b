"""Local servers that speak each wire format, count what reaches them, and fail to order.

They share no code with the client: the standard library parses what it sends.
"""

import base64
import contextlib
import email
import gzip
import io
import json
import socket
import struct
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import torch
from PIL import Image
from toys import SHAPE, Whole

NAMES = ["ant", "bee, honeybee", "cat", "dog"]
LENGTH = "Inference-Header-Content-Length"


def unpng(content):
    Image.open(io.BytesIO(content)).verify()  # Only this checks the checksums.
    values = np.atleast_3d(np.array(Image.open(io.BytesIO(content), formats=["PNG"])))
    return (values.transpose(2, 0, 1) / np.float32(255))[None]


def softmax(logits):
    return torch.from_numpy(logits).softmax(-1).numpy()


def best(logits, count):
    """(index, probability) for one image, best first."""
    chances = softmax(logits[0])
    return [(int(index), float(chances[index])) for index in np.argsort(-chances)[:count]]


class Format:
    """`images` gives float [N, C, H, W] pixels from a request, and `reply` JSON from logits."""

    path = "/classify"

    def get(self, path):
        return None


class OpenInference(Format):
    path = "/v2/models/toy/infer"

    def __init__(self, binary=False, datatype="FP32", shape=(-1, *SHAPE), described=True):
        self.binary, self.datatype, self.shape, self.described = binary, datatype, shape, described

    def get(self, path):
        if path == "/v2":
            return {"name": "toy", "extensions": ["binary_tensor_data"] * self.binary}
        if path == "/v2/models/toy" and self.described:
            return {
                "name": "toy",
                "inputs": [{"name": "pixels", "datatype": self.datatype, "shape": self.shape}],
                "outputs": [
                    {"name": "label", "datatype": "INT64", "shape": [-1]},
                    {"name": "logits", "datatype": "FP32", "shape": [-1, 4]},
                ],
            }
        return None

    def images(self, request):
        assert (LENGTH in request.headers) == self.binary
        split = int(request.headers.get(LENGTH, len(request.body)))
        (tensor,), raw = json.loads(request.body[:split])["inputs"], request.body[split:]
        assert (tensor["name"], tensor["datatype"]) == ("pixels", self.datatype)
        assert all(ours in (-1, got) for ours, got in zip(self.shape, tensor["shape"], strict=True))
        assert not self.binary or tensor["parameters"]["binary_data_size"] == len(raw)
        if self.datatype == "BYTES":
            files = [base64.b64decode(text) for text in tensor.get("data", [])]
            while raw:
                end = 4 + struct.unpack("<I", raw[:4])[0]
                files, raw = [*files, raw[4:end]], raw[end:]
            return np.concatenate([unpng(file) for file in files])
        dtype = {"FP32": "<f4", "UINT8": "u1"}[self.datatype]
        values = np.frombuffer(raw, dtype) if self.binary else np.array(tensor["data"], dtype)
        values = values.reshape(-1, *tensor["shape"][-3:])
        values = values.transpose(0, 3, 1, 2) if self.shape[-1] == 3 else values
        return values / np.float32(255 if self.datatype == "UINT8" else 1)

    def reply(self, logits, request):
        tensors = {("label", "INT64"): logits.argmax(1), ("logits", "FP32"): logits}
        outputs = [
            {"name": name, "datatype": datatype, "shape": values.shape}
            | (
                {"parameters": {"binary_data_size": values.nbytes}}
                if self.binary
                else {"data": values.ravel().tolist()}
            )
            for (name, datatype), values in tensors.items()
        ]
        head = json.dumps({"model_name": "tóy", "outputs": outputs}, ensure_ascii=False).encode()
        if not self.binary:
            return head
        request.extra[LENGTH] = len(head)
        return head + b"".join(values.tobytes() for values in tensors.values())


class TFServing(Format):
    path = "/v1/models/toy:predict"

    def images(self, request):
        return np.array(request.json()["instances"], np.float32).transpose(0, 3, 1, 2)

    def reply(self, logits, request):
        return {"predictions": logits.tolist()}


class MLflow(TFServing):
    path = "/invocations"

    def images(self, request):
        return np.array(request.json()["inputs"], np.float32)


class TorchServe(Format):
    path = "/predictions/toy"

    def images(self, request):
        return unpng(request.body)

    def reply(self, logits, request):
        return {str(index): chance for index, chance in best(logits, 3)}


class HuggingFace(Format):
    path = "/"

    def images(self, request):
        return unpng(base64.b64decode(request.json()["inputs"]))

    def reply(self, logits, request):
        count = request.json().get("parameters", {}).get("top_k", 2)
        return [{"label": NAMES[index], "score": chance} for index, chance in best(logits, count)]


class Imagga(Format):
    path = "/v2/tags"

    def images(self, request):
        head = f"Content-Type: {request.headers['Content-Type']}\r\n\r\n".encode()
        (part,) = email.message_from_bytes(head + request.body).get_payload()
        assert part.get_param("name", header="content-disposition") == "image"
        return unpng(part.get_payload(decode=True))

    def reply(self, logits, request):
        tags = [{"confidence": 100 * p, "tag": {"en": NAMES[i]}} for i, p in best(logits, 3)]
        return {"result": {"tags": tags}, "status": {"text": "", "type": "success"}}


class Custom(Format):
    """By default it takes a PNG file as the whole body."""

    def __init__(self, reply, images=lambda request: unpng(request.body)):
        self.reply, self.images = reply, images


class Request(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *arguments):
        pass

    def json(self):
        assert self.headers["Content-Type"] == "application/json"
        return json.loads(self.body)

    def answer(self, status, content=b"", **headers):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in ({"Content_Length": len(content)} | self.extra | headers).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(content)

    def setup(self):
        super().setup()
        self.server.sockets.append(self.connection)

    def do_GET(self):
        self.extra = {}
        self.server.requests.append((self.path, self.headers))
        found = self.server.format.get(self.path)
        self.answer(200 if found else 404, found)

    def do_POST(self):
        server, self.extra = self.server, {}
        self.body = self.rfile.read(int(self.headers["Content-Length"]))
        server.requests.append((self.path, self.headers))
        if self.path.partition("?")[0] != server.format.path:
            return self.answer(404, {"error": "no such model"})
        try:
            self.images = torch.from_numpy(server.format.images(self))
        except Exception as error:
            return self.answer(400, {"error": repr(error)})
        with server.lock:
            server.seen.extend(self.images)
            server.batches.append(len(self.images))
            mishap = server.trouble(self)
        if mishap:
            return mishap(self)
        with torch.no_grad():
            logits = server.model(self.images).numpy()
        return self.answer(200, server.format.reply(logits, self))


class Server(ThreadingHTTPServer):
    """`trouble(request)` may return a function that answers in the model's place."""

    request_queue_size = 128

    def __init__(self, format, model=None, trouble=lambda request: None, port=0):
        super().__init__(("127.0.0.1", port), Request)
        self.format, self.model, self.trouble = format, model or Whole(), trouble
        self.seen, self.batches, self.requests, self.sockets = [], [], [], []
        self.lock, self.stopped = threading.Lock(), threading.Event()
        self.url = f"http://127.0.0.1:{self.server_port}{format.path}"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def handle_error(self, request, address):
        """Clients hang up on stalled and oversized replies."""

    def stop(self):
        self.stopped.set()
        self.shutdown()
        self.socket.close()
        for connection in self.sockets:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


def status(code, content=b"<html>Sorry</html>", **headers):
    return lambda request: request.answer(code, content, **headers)


def reset(request):
    request.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    request.connection.close()
    request.close_connection = True


def stall(request):
    request.server.stopped.wait()
    request.close_connection = True


def trickle(request):
    """A byte at a time, without end."""
    request.answer(200, b"", Content_Length=10**6)
    while not request.server.stopped.is_set():
        request.wfile.write(b" ")
        time.sleep(0.02)


def flood(request):
    """A reply that states no length, and has no end."""
    request.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
    while not request.server.stopped.is_set():
        request.wfile.write(b"10000\r\n" + b" " * 0x10000 + b"\r\n")


def bomb(request):
    request.answer(200, gzip.compress(b" " * 20_000_000, 1), Content_Encoding="gzip")


def cut_short(request):
    request.answer(200, b"[0.", Content_Length=100)
    request.close_connection = True


broken_json = status(200, b'{"predictions": [[0.1, ')
