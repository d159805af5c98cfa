"""How many good and bad answers KTO trains on, and the weights that would suit that."""

from forktune.data.rows import Rows
from forktune.engine.config import schema

# The paper's advice: the good answers' total weight should be between 1 and 4/3 of the bad ones'.
_MIN_RATIO = 1.0
_MAX_RATIO = 4 / 3
_ROUNDING = 0.01  # so that the weights that are advised, at three digits, pass


def counts(rows: Rows) -> dict[str, int]:
    return {"good": int(rows.index["good_answers"].sum()), "bad": int(rows.index["bad_answers"].sum())}


def lines(rows: Rows, loss: schema.Loss) -> list[str]:
    good, bad = counts(rows).values()
    said = f"Labels: {good} good and {bad} bad answers are trained on."
    if not good or not bad:
        return [f"{said} WARNING: they are all of one kind, so check the label column."]
    good_weight = good * loss.keywords.get("desirable_weight", 1.0)
    bad_weight = bad * loss.keywords.get("undesirable_weight", 1.0)
    if bad_weight * (_MIN_RATIO - _ROUNDING) <= good_weight <= bad_weight * (_MAX_RATIO + _ROUNDING):
        return [f"{said} The loss's weights suit that."]
    if good < bad:
        rarer, other, low, high = "desirable", "undesirable", _MIN_RATIO * bad / good, _MAX_RATIO * bad / good
    else:
        rarer, other, low, high = "undesirable", "desirable", good / bad / _MAX_RATIO, good / bad / _MIN_RATIO
    advice = f"loss.{rarer}_weight from {low:.3g} to {high:.3g} would suit that, with loss.{other}_weight=1."
    return [f"{said} WARNING: one kind outweighs the other. {advice}"]
