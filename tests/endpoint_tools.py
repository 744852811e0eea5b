"""What the endpoint tests share."""

import pytest
from stand_ins import Server

from feint.models.endpoints import open_endpoint

QUICK = {"rate": "inf", "backoff": 0.001}
SECRET = "sk-Zq81xVb7/Lm42+Tw9c"


@pytest.fixture
def serve():
    """Starts stand-ins, and stops them after the test."""
    servers = []

    def start(*arguments, **options):
        servers.append(Server(*arguments, **options))
        return servers[-1]

    yield start
    for server in servers:
        server.stop()


def connect(place, **settings):
    """A stand-in, a URL or a file as a function of pixels, with the model as its `model`."""
    model = open_endpoint(str(getattr(place, "url", place)), QUICK | settings)

    def ask(pixels):
        return model.function(model.preprocess(pixels))

    ask.model = model
    return ask


def first(*mishaps):
    """Trouble for the first requests only."""
    left = iter(mishaps)
    return lambda request: next(left, None)


def always(mishap):
    return lambda request: mishap


def as_bytes(images):
    return sorted(image.contiguous().numpy().tobytes() for image in images)
