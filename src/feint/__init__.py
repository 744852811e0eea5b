"""Measure how an image classifier stands up to black-box adversarial examples."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from feint.audit.api import attack as attack
    from feint.audit.api import transfer as transfer
    from feint.audit.bench.api import bench as bench
    from feint.audit.catalogue import list as list
    from feint.audit.demo import demo as demo
    from feint.audit.report.api import report as report
    from feint.audit.run import Run as Run
    from feint.audit.train import train as train
    from feint.audit.verify import verify as verify
    from feint.audit.victim_options import load as load
    from feint.core.errors import Halt as Halt
    from feint.core.errors import Refusal as Refusal
    from feint.models.model import Model as Model

# Imported on first use, so that `feint --help` does not wait for torch.
_HOMES = {
    "attack": "audit.api",
    "transfer": "audit.api",
    "list": "audit.catalogue",
    "demo": "audit.demo",
    "train": "audit.train",
    "verify": "audit.verify",
    "bench": "audit.bench.api",
    "report": "audit.report.api",
    "load": "audit.victim_options",
    "Run": "audit.run",
    "Halt": "core.errors",
    "Refusal": "core.errors",
    "Model": "models.model",
}
__all__ = [name for name in _HOMES if name != "list"]  # `import *` must not hide the builtin.


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'feint' has no attribute '{name}'")
    return getattr(importlib.import_module(f"feint.{_HOMES[name]}"), name)
