"""The CIFAR-10 surrogates with random weights, which know nothing."""

import runpy
from functools import partial

import torch
from cases import ASSETS


def _untrained(name: str) -> torch.nn.Module:
    torch.manual_seed(0)
    return runpy.run_path(f"{ASSETS}/zoo/cifar_zoo.py")["ARCHITECTURES"][name](10)


vgg, densenet, googlenet = (partial(_untrained, name) for name in ("vgg", "densenet", "googlenet"))
