"""The models and images that the speed benchmarks share, and a way to time feint on them."""

import contextlib
import functools
import io
import itertools
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from cases import QUERY, RUNS

import feint
from feint.audit.options import Inputs, choose_device

DEVICE = choose_device(None)
GPU = DEVICE.type == "cuda"


@dataclass(frozen=True)
class Workload:
    case: str
    count: int

    def __str__(self):
        return f"{self.count} at {self.images.shape[-1]} px"

    @property
    def spec(self):
        return QUERY[self.case]

    @property
    def eps(self):
        return int(self.spec.eps.partition("/")[0]) / 255

    @functools.cached_property
    def model(self):
        return feint.load(self.spec.victims[0], device=DEVICE)

    @functools.cached_property
    def file(self):
        """Images of the report half, over again if need be, that the victim gets right."""
        path = RUNS / "speed" / f"{self.case}-{self.count}.npz"
        if not path.exists():
            data, model = self.spec.data, self.model
            items = Inputs(**data.options).read(data.path).items[data.half :]
            pairs = ((item.pixels(model.size, 3), item.label) for item in items)
            right = (
                (pixels, label)
                for pixels, label in pairs
                if self.spec.target != label == self.plain(pixels[None].to(DEVICE) / 255).argmax()
            )
            images, labels = zip(*itertools.islice(itertools.cycle(right), self.count), strict=True)
            path.parent.mkdir(parents=True, exist_ok=True)
            np.savez(path, images=torch.stack(images).numpy(), labels=labels)
        return path

    @functools.cached_property
    def images(self):
        return torch.from_numpy(np.load(self.file)["images"]).to(DEVICE) / 255

    @functools.cached_property
    def labels(self):
        return torch.from_numpy(np.load(self.file)["labels"]).to(DEVICE)

    def plain(self, pixels):
        return self.model.function(self.model.preprocess(pixels))

    def api(self, **options):
        """The run, and the seconds of the whole call. Models are loaded before it."""
        options = {"eps": self.spec.eps, "target": self.spec.target} | options
        if "surrogate" in options:
            options["surrogate"] = [
                feint.load(text, device=DEVICE) for text in options["surrogate"]
            ]
        inputs = self.model, self.images, self.labels
        with tempfile.TemporaryDirectory() as out, contextlib.redirect_stderr(io.StringIO()):
            start = time.time()
            run = feint.attack(*inputs, out=out, **options)
            seconds = time.time() - start
            files = (run.path / row.adversarial_file for row in run.rows if row.adversarial_file)
            return Timed(run, seconds, sorted(file.stat().st_mtime - start for file in files))

    def command(self, **options):
        """The same through the command, with its imports and loading, and its peak megabytes."""
        options = {"eps": self.spec.eps, "target": self.spec.target} | options
        words = [
            word
            for key, values in options.items()
            for value in (values if isinstance(values, list) else [values])
            for word in (() if value is None else (f"--{key.replace('_', '-')}", str(value)))
        ]
        with tempfile.TemporaryDirectory() as out:
            start = time.time()
            arguments = ["attack", self.spec.victims[0], self.file, "--out", out, *words]
            megabytes = spawn("-m", "feint", *arguments)
            seconds, run = time.time() - start, feint.Run.open(out)
            files = (run.path / row.adversarial_file for row in run.rows if row.adversarial_file)
            moments = sorted(file.stat().st_mtime - start for file in files)
            return Timed(run, seconds, moments, megabytes)


@dataclass(frozen=True)
class Timed:
    run: feint.Run
    seconds: float
    successes: list[float]
    """When each adversarial file was written."""
    megabytes: float = 0

    @property
    def queries(self):
        return sum(row.queries for row in self.run.rows)

    @property
    def attacking(self):
        """Seconds without the preflight, the files and the report."""
        return sum(row.seconds for row in self.run.rows)


def spawn(*arguments):
    """Run Python, and return its peak memory in megabytes."""
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, *map(str, arguments)], **quiet) as process:
        status, peak = Path(f"/proc/{process.pid}/status"), 0
        while process.poll() is None:
            lines = status.read_text().splitlines()
            peak = max([peak, *(int(line.split()[1]) for line in lines if "VmHWM" in line)])
            time.sleep(0.02)
    if process.returncode:
        raise RuntimeError(f"{arguments} exited {process.returncode}")
    return peak / 1024


SMALL, MANY, LARGE = (
    Workload("C10-U-resnet", 8),
    Workload("C10-U-resnet", 1000),
    Workload("IN-U", 128 if GPU else 16),
)
