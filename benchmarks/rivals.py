"""The other side of each speed comparison: peers, and plain versions of the papers' procedures."""

import contextlib
import math
import time

import torch
import torchattacks
from torch.nn import functional as F

from feint.networks.weights import load_autoencoder


class Reached(BaseException):
    """Stops a peer once enough images are fooled."""


class Counted(torch.nn.Module):
    """The victim, in batches of at most `size`. It counts every image that it is shown."""

    def __init__(self, work, size=1 << 30, watch=None):
        super().__init__()
        self.module, self.work, self.size = work.model.function, work, size
        self.seen, self.watch = 0, watch

    def forward(self, pixels):
        self.seen += len(pixels)
        logits = torch.cat([self.work.plain(part) for part in pixels.split(self.size)])
        if self.watch:
            self.watch(pixels, logits)
        return logits


def batches(work, size, count=None):
    return zip(work.images[:count].split(size), work.labels[:count].split(size), strict=True)


def torchattacks_square(work, size, count, budget):
    model = Counted(work).eval()
    attack = torchattacks.Square(model, eps=work.eps, n_queries=budget, p_init=0.1)
    for images, labels in batches(work, size, count):
        attack(images, labels)
    return model.seen


def art_square(work, size, count, budget):
    from art.attacks.evasion import SquareAttack
    from art.estimators.classification import PyTorchClassifier

    model, classes = Counted(work).eval(), work.plain(work.images[:1]).shape[1]
    loss, shape = torch.nn.CrossEntropyLoss(), tuple(work.images.shape[1:])
    classifier = PyTorchClassifier(model, loss, shape, classes, clip_values=(0, 1))
    attack = SquareAttack(
        classifier, max_iter=budget, eps=work.eps, p_init=0.1, batch_size=size, verbose=False
    )
    attack.generate(work.images[:count].cpu().numpy(), work.labels[:count].cpu().numpy())
    return model.seen


def torchattacks_transfer(work, size, count, name):
    kind = {"mi-fgsm": "MIFGSM", "dim": "DIFGSM", "tim": "TIFGSM"}[name]
    more = {"diversity_prob": 0} if name == "tim" else {}
    attack = getattr(torchattacks, kind)(Counted(work).eval(), work.eps, decay=1, steps=10, **more)
    return sum(len(attack(images, labels)) for images, labels in batches(work, size, count))


def plain_cdam(work, size, count, steps):
    """Float32, with one forward and backward pass for each of the 30 copies."""
    for images, labels in batches(work, size, count):
        z, velocity = images, 0
        for _ in range(steps):
            noise, gradient = 0.1 * torch.randn_like(z), 0
            masks = torch.eye(3, device=z.device).bool()
            alone = [torch.where(kept.view(3, 1, 1), z, 0.5) for kept in masks]
            views = [*((0.2, view) for view in (z, *alone)), (0.5, z + noise), (0.5, z - noise)]
            for weight, view in views:
                for scale in (1, 1 / 2, 1 / 4, 1 / 8, 1 / 16):
                    copy = view.clone().requires_grad_()
                    loss = F.cross_entropy(work.plain(0.5 + scale * (copy - 0.5)), labels)
                    gradient = gradient + weight * torch.autograd.grad(loss, copy)[0]
            velocity = velocity + gradient / gradient.abs().mean((1, 2, 3), True)
            z = (z + work.eps / steps * velocity.sign()).clamp(0, 1)
    return len(work.images[:count])


@torch.no_grad()
def published_difattack(work, size, count, weights, budget, tau=8):
    """One image at a time, with two decoder and two victim passes for each candidate."""
    network, queries = load_autoencoder(weights).to(work.images.device), 0
    for image, label in batches(work, 1, min(count or 16, 16)):
        visual = [level.expand(tau, -1, -1, -1) for level in network.encode(image)]
        mean = 0.05 * torch.randn_like(image)
        for _ in range(budget // tau):
            noise = torch.randn(tau, *image.shape[1:], device=image.device)
            latent = network.encode(image + mean + 0.05 * noise)
            for _ in range(2):
                decoded = network.decode(network.fuse(latent, visual), image.shape)
                logits = work.plain(image + (decoded - image).clamp(-work.eps, work.eps))
            queries += tau
            others = logits.index_fill(1, label, -torch.inf).amax(1)
            margins = logits[:, label[0]] - others
            if (margins < 0).any():
                break
            standard = (margins - margins.mean()) / (margins.std() + 1e-10)
            mean -= 0.05 * (standard.view(-1, 1, 1, 1) * noise).mean(0)
    return queries


def square_to_success(work, size, share):
    """Seconds until torchattacks' Square, on all images at once, has fooled this share."""
    target, fooled = work.spec.target, set()
    marks = work.images.flatten(1)[:, ::97]

    def watch(pixels, logits):
        owners = torch.cdist(pixels.flatten(1)[:, ::97], marks, torch.inf).argmin(1)
        answers = logits.argmax(1)
        won = answers != work.labels[owners] if target is None else answers == target
        fooled.update(owners[won].tolist())
        if len(fooled) >= math.ceil(share * len(marks)):
            raise Reached

    first = 0.1 if work.images.shape[-1] < 64 else 0.05
    loss = "margin" if target is None else "ce"
    model = Counted(work, size, watch).eval()
    attack = torchattacks.Square(model, eps=work.eps, n_queries=10_000, p_init=first, loss=loss)
    if target is not None:
        attack.set_mode_targeted_by_function(lambda _, labels: labels * 0 + target, quiet=True)
    start = time.time()
    with contextlib.suppress(Reached):
        attack(work.images, work.labels)
        return math.inf
    return time.time() - start
