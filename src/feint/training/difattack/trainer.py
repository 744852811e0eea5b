"""One step of the autoencoder's training, and the pairs that it keeps between steps."""

from torch import Tensor

from feint.core.draws import Draws
from feint.models.precision import autocast, half_pays
from feint.networks.autoencoder import Architecture, Autoencoder
from feint.training.difattack.losses import decodings, total_loss
from feint.training.difattack.pairs import Pairs, make_pairs
from feint.training.difattack.recipe import Recipe
from feint.training.loop import Trainer, under


class AutoencoderTrainer(Trainer[Recipe, Autoencoder]):
    weight_decay = 1e-5
    _pairs: Pairs | None = None

    def build(self, channels: int) -> Autoencoder:
        chosen = self.recipe.model_dump(include={"width", "df", "cancel"})
        return Autoencoder(Architecture(channels=channels, **chosen))

    def loss(self, draws: Draws) -> Tensor:
        pairs = self._next_pairs(draws)
        clean, adversarial = pairs.clean / 255, pairs.adversarial / 255
        judges = list(zip(self.course.surrogates, pairs.labels.T, strict=True))
        if not self.recipe.all_surrogates:
            judges = [judges[self.steps % len(judges)]]
        with autocast(self.device, half_pays(self.network, self.device)):
            decoded = decodings(self.network, clean, adversarial)
        radius = self.course.threat.per_value(clean)
        return total_loss(decoded, clean, adversarial, judges, self.recipe, radius)

    def figures(self, draws: Draws) -> dict[str, float]:
        """The mean L2 distance of G(x, x) from x in [0, 1]."""
        clean = self.first / 255
        same = decodings(self.network, clean, clean)[0]
        return {"reconstruction_error": float((same - clean).flatten(1).norm(dim=1).mean())}

    def memory(self) -> dict[str, Tensor]:
        return {f"pairs.{k}": v for k, v in vars(self._pairs).items()} if self._pairs else {}

    def recall(self, tensors: dict[str, Tensor]) -> None:
        if stored := under("pairs.", tensors):
            self._pairs = Pairs(**stored)

    def _next_pairs(self, draws: Draws) -> Pairs:
        course, recipe = self.course, self.recipe
        batch, repeat = divmod(self.steps, recipe.reuse)
        if repeat and self._pairs:
            return self._pairs[draws.integers(len(self._pairs.clean))]
        fresh = make_pairs(course.batches(batch), course.surrogates, course.threat, recipe, draws)
        self._pairs = self._pairs.joined(fresh) if self._pairs and recipe.reuse > 1 else fresh
        return fresh
