"""A suite file, with its scale and the user's paths laid over it."""

import fnmatch
import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt

from feint.core.errors import Refusal, describe, validated

_SHIPPED = files("feint.audit.bench") / "suites"

Value = bool | int | float | str
Entries = dict[str, dict[str, Any]]


class Contender(BaseModel):
    """A line of a table: an attack, and any changes to how its network is trained."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    attack: str
    name: str | None = None
    train: dict[str, Value] = {}


def _contender(entry: Any) -> Any:
    return {"attack": entry} if isinstance(entry, str) else entry


class Table(BaseModel):
    """A table, with all that it inherits. Other keys are options of `feint.attack`."""

    model_config = ConfigDict(frozen=True, extra="allow")

    title: str = ""
    dataset: str = ""
    command: Literal["attack", "transfer"] = "attack"
    images: str
    labels: str | None = None
    exclude: list[int | str] = []
    one_per_class: bool = False
    all_correct: bool = False
    victims: dict[str, str] = Field(min_length=1)
    surrogates: dict[str, str]
    only: list[str] = []
    ensemble: Literal["no", "also", "only"] = "no"
    attacks: list[Annotated[Contender, BeforeValidator(_contender)]] = Field(
        default=[Contender(attack="auto")], min_length=1
    )
    budgets: dict[str, PositiveInt] = {}
    goals: list[int | str] = Field(default=["untargeted"], min_length=1)
    defences: list[str | list[str]] = Field(default=["none"], min_length=1)
    sweep: dict[str, Annotated[list[Value], Field(min_length=1)]] = Field(default={}, max_length=1)
    training_images: str | None = None
    train: dict[str, dict[str, Value]] = {}
    train_for_target: bool = False

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class _Layer(BaseModel):
    model_config = ConfigDict(extra="forbid")

    cases: Entries = {}
    tables: Entries = {}


class _File(_Layer):
    title: str = ""
    scales: dict[str, _Layer] = {}


@dataclass(frozen=True)
class Suite:
    title: str
    tables: dict[str, Table]


def shipped() -> list[str]:
    return sorted(path.name.removesuffix(".toml") for path in _SHIPPED.iterdir())


def suite_text(suite: str | Path) -> str:
    """The TOML of a file, or of a suite that comes with feint."""
    if suite in shipped():
        return (_SHIPPED / f"{suite}.toml").read_text("utf-8")
    try:
        return Path(suite).read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise Refusal(
            f"cannot read '{suite}' ({describe(error)}): give a UTF-8 TOML file. "
            f"The suites that come with feint are {' and '.join(shipped())}"
        ) from None


def _parsed(suite: str | Path) -> dict[str, Any]:
    try:
        return tomllib.loads(suite_text(suite))
    except tomllib.TOMLDecodeError as error:
        raise Refusal(f"'{suite}' is not valid TOML: {error}") from None


def read_suite(
    suite: str | Path,
    scale: str | None = None,
    paths: str | Path | None = None,
    wanted: Sequence[str] = (),
) -> Suite:
    """The tables that match a pattern in `wanted`, or all of them."""
    file = validated(_File, _parsed(suite), str(suite))
    if scale is not None:
        if scale not in file.scales:
            choice = ", ".join(file.scales) or "none"
            raise Refusal(f"{suite} has no scale '{scale}': it has {choice}")
        _lay_over(file, file.scales[scale], f"scale {scale}")
    if paths is not None:
        _lay_over(file, validated(_Layer, _parsed(paths), str(paths)), str(paths))
    if not file.tables:
        raise Refusal(f"{suite} has no tables: add a [tables.NAME] section")
    for pattern in wanted:
        if not fnmatch.filter(file.tables, pattern):
            raise Refusal(f"{suite} has no table '{pattern}': it has {', '.join(file.tables)}")
    tables = {
        name: _table(name, entry, file.cases)
        for name, entry in file.tables.items()
        if any(fnmatch.fnmatch(name, pattern) for pattern in wanted or ["*"])
    }
    return Suite(file.title or Path(suite).stem, tables)


def _lay_over(file: _File, layer: _Layer, owner: str) -> None:
    for kind, own, changes in (
        ("case", file.cases, layer.cases),
        ("table", file.tables, layer.tables),
    ):
        for name, keys in changes.items():
            if name not in own:
                raise Refusal(f"{owner} changes a {kind} '{name}'; the suite has {', '.join(own)}")
            own[name].update(_keys(keys))


def _keys(entry: dict[str, Any]) -> dict[str, Any]:
    """Options may be spelt as on the command line."""
    return {key.replace("-", "_"): value for key, value in entry.items()}


def _inherited(entry: dict[str, Any], cases: Entries) -> dict[str, Any]:
    keys, seen = _keys(entry), []
    while (parent := keys.pop("case", None)) is not None:
        if parent in seen:
            raise Refusal(f"case '{parent}' inherits from itself: remove one of the `case` keys")
        if str(parent) not in cases:
            raise Refusal(
                f"there is no case '{parent}': the suite has {', '.join(cases) or 'none'}"
            )
        seen.append(parent)
        keys = _keys(cases[str(parent)]) | keys
    return keys


def _table(name: str, entry: dict[str, Any], cases: Entries) -> Table:
    if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,63}", name):
        raise Refusal(f"table '{name}' names its files: use small letters, digits, - and _")
    keys = _inherited(entry, cases)
    if isinstance(keys.get("surrogates"), str):
        # An open set: the adversary has only what another case gives it.
        other = _inherited({"case": keys["surrogates"]}, cases)
        keys["surrogates"] = other.get("surrogates", other.get("victims"))
        keys |= {key: other[key] for key in ("training_images", "train") if key in other}
    return validated(Table, {"surrogates": keys.get("victims", {})} | keys, f"table {name}")
