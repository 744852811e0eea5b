"""What the weights file needs to know of a network."""

from typing import ClassVar

from pydantic import BaseModel
from torch import nn


class Network(nn.Module):
    """A network that is built from its `architecture` alone."""

    kind: ClassVar[str]
    """What `feint train` calls it."""
    architecture: BaseModel
