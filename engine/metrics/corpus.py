"""A corpus error rate: all the edits over all the reference's words, which is not the mean of the rows' rates."""

import re

from forktune.engine.metrics.definitions import Metrics

EDITS, LENGTH = "edits", "reference_length"  # the named parts of a reward that has such a rate
_EDITS_METRIC = re.compile(rf"(?P<source>sources/[^/]+/)?(?:reward|generated)/(?P<label>.+)/{EDITS}")


def with_corpus_rates(metrics: Metrics, of_all_rows: Metrics | None = None) -> Metrics:
    """Put corpus/<label> in place of the means of those two parts.

    One row's edits are divided by the mean length `of_all_rows`, so that the mean of the rows' figures is the rate.
    """
    result = dict(metrics)
    for match in filter(None, map(_EDITS_METRIC.fullmatch, metrics)):
        length = match[0].removesuffix(EDITS) + LENGTH
        if length in metrics:
            edits, _ = result.pop(match[0]), result.pop(length)
            result[f"{match['source'] or ''}corpus/{match['label']}"] = edits / ((of_all_rows or metrics)[length] or 1)
    return result
