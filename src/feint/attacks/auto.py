"""The default attack: whichever suits what the victim returns and what is at hand."""

from feint.attacks.base import Attack, Needs, Setting
from feint.attacks.guided.labels import GuidedRays
from feint.attacks.guided.search import Guided
from feint.attacks.transfer.warp import Warp
from feint.models.surrogate import Surrogate


class Auto(Attack):
    """Chooses for you: `guided` for scores, top-k or labels, and `warp` in `feint transfer`.

    Without --surrogate it takes small hub models for images of more than 64 px.
    """

    @property
    def needs(self) -> Needs:
        return Needs(surrogates="optional")

    def adapted(self, setting: Setting) -> Attack:
        return Warp() if setting.transfer else Guided().adapted(setting)

    def explain(self, setting: Setting) -> str:
        if setting.transfer:
            method = "warp, since a transfer run does not search"
        elif setting.feedback != "label" and setting.scores != "true":
            method = (
                f"guided by scores and by labels in turn, since the scores are {setting.scores}"
            )
        elif setting.feedback != "label":
            given = "all its scores" if setting.feedback == "scores" else "its top scores"
            method = f"guided, since the model returns {given}"
        elif isinstance(self.adapted(setting), GuidedRays):
            method = "guided from the transferred example, since the model returns only labels"
        else:
            method = "a boundary search, since the model returns only labels"
        if setting.random and not setting.transfer:
            method += "; with larger steps, since it answers at random"
        held = ", ".join(f"{one.name} ({_classes(one)})" for one in setting.surrogates)
        return f"{method}. Surrogates: {held or 'none'}."


def _classes(surrogate: Surrogate) -> str:
    if surrogate.head:
        return "fitted to your classes"
    return "same classes" if surrogate.has_all_classes else f"{surrogate.shared} classes shared"
