"""A linear head that gives any backbone the user's own classes."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from feint.attacks.transfer.transforms import warped
from feint.core.draws import Draws
from feint.core.rows import batch_for, is_large
from feint.models.surrogate import Surrogate


def fit_head(
    backbone: Surrogate, images: Tensor, labels: Tensor, classes: int, seed: int
) -> Surrogate:
    """Logistic regression on pooled features of warped views. `images` are uint8."""
    found, start = [], 0
    with torch.no_grad():
        for batch in images.split(batch_for(images.shape, images.device)):
            draws = Draws.of(seed, range(start, start := start + len(batch)), batch.device)
            views = (warped(batch / 255, draws.at(i)) for i in range(2 if is_large(batch) else 6))
            found.append(torch.stack([backbone.pooled(view) for view in views], 1))
    features = torch.cat(found)
    labels, features = labels.repeat_interleave(features.shape[1]), features.flatten(0, 1)
    mean, spread = features.mean(0), features.std(0)
    spread = (spread + 0.1 * spread.mean()).clamp(min=1e-6)
    features = (features - mean) / spread

    weight = features.new_zeros(classes, len(mean), requires_grad=True)
    bias = features.new_zeros(classes, requires_grad=True)
    optimiser = torch.optim.LBFGS([weight, bias], max_iter=40, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        value = F.cross_entropy(F.linear(features, weight, bias), labels)
        value = value + 0.01 * (weight.square().sum() + bias.square().mean())
        value.backward()
        return value

    optimiser.step(loss)
    head = nn.Linear(len(mean), classes, device=features.device).requires_grad_(False)
    head.weight.copy_(weight.detach() / spread)
    head.bias.copy_(bias.detach() - head.weight @ mean)
    return backbone.with_head(head)
