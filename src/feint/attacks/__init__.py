"""Attacks, and everything that is needed to write one: `from feint.attacks import QueryAttack`."""

from feint.attacks.base import Attack, Needs, QueryAttack, Setting, Task, TransferAttack
from feint.attacks.score.greedy import Best
from feint.core.reply import Ask, Reply
from feint.core.rows import Rows, per_row, unit, where
from feint.core.settings import Amount

__all__ = [
    "Amount",
    "Ask",
    "Attack",
    "Best",
    "Needs",
    "QueryAttack",
    "Reply",
    "Rows",
    "Setting",
    "Task",
    "TransferAttack",
    "per_row",
    "unit",
    "where",
]
