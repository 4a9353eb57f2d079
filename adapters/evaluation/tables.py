"""An evaluation's CSV files. Each function gives a header and then the rows, or nothing."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from adapters.evaluation.curves import Bins, Counts
from adapters.evaluation.measures import Cases, Measures
from adapters.evaluation.result import Evaluation
from adapters.evaluation.scored import Scored
from adapters.scores.intervals import Interval

MEASURE_COLUMNS = ("metric", "class", *Interval._fields)
MOST_PROBABILITIES_WRITTEN = 5_000_000

Rows = Iterator[tuple[Any, ...]]


def metrics(evaluation: Evaluation) -> Rows:
    yield MEASURE_COLUMNS
    yield from _measure_rows(evaluation.metrics)
    if evaluation.positive:  # some of the overall rows are that class's
        yield "positive", evaluation.positive, None, None, None


def confusion(evaluation: Evaluation) -> Rows:
    cases, classes = evaluation.cases, evaluation.classes
    pairs = Counter(zip(cases.labels.tolist(), cases.predicted.tolist(), strict=True))
    yield "true", "predicted", "count"
    yield from ((classes[a], classes[b], count) for (a, b), count in sorted(pairs.items()))


def curves(evaluation: Evaluation) -> Rows:
    return _for_each_class(Counts, evaluation)


def reliability(evaluation: Evaluation) -> Rows:
    return _for_each_class(Bins, evaluation)


def predictions(evaluation: Evaluation) -> Rows:
    return _prediction_rows(evaluation.scored, evaluation.cases)


def subgroups(evaluation: Evaluation) -> Rows:
    yield "column", "level", *MEASURE_COLUMNS, "cases", "patients"
    for each in evaluation.subgroups:
        for row in _measure_rows(each.metrics):
            yield each.column, each.level, *row, each.cases, each.patients


def shortcuts(evaluation: Evaluation) -> Rows:
    yield "column", "alone", "within", "flagged"
    for each in evaluation.shortcuts:
        yield each.column, each.alone, each.within, _as_text(each.flagged)


def methods(evaluation: Evaluation) -> Rows:
    yield "method", *MEASURE_COLUMNS
    for each in evaluation.each_method if evaluation.rivals else ():
        yield from ((each.scored.method, *row) for row in _measure_rows(each.metrics))


def differences(evaluation: Evaluation) -> Rows:
    yield "method", "minus", *MEASURE_COLUMNS
    for rival in evaluation.rivals:
        pair = evaluation.scored.method, rival.scored.method
        yield from ((*pair, *row) for row in _measure_rows(rival.differences))


def predictions_by_method(evaluation: Evaluation) -> Rows:
    yield "method", *next(predictions(evaluation))
    for each in evaluation.each_method if evaluation.rivals else ():
        _, *rows = _prediction_rows(each.scored, each.cases)
        yield from ((each.scored.method, *row) for row in rows)


TABLES: dict[str, Callable[[Evaluation], Rows]] = {
    "metrics": metrics,
    "predictions": predictions,
    "confusion": confusion,
    "curves": curves,
    "reliability": reliability,
    "subgroups": subgroups,
    "shortcuts": shortcuts,
    "methods": methods,
    "differences": differences,
    "predictions-by-method": predictions_by_method,
}


def holds_probabilities(cases: Cases) -> bool:
    """Whether predictions.csv has a column for each class."""
    return cases.log_probabilities.size <= MOST_PROBABILITIES_WRITTEN


def _measure_rows(measures: Measures) -> Rows:
    for key, found in measures.items():
        yield *key, *(None if math.isnan(value) else round(value, 6) for value in found)


def _for_each_class(kind: type[Counts] | type[Bins], evaluation: Evaluation) -> Rows:
    yield "class", *kind._fields
    for label in np.unique(evaluation.cases.labels):
        columns = (column.tolist() for column in kind.of(evaluation.cases, label))
        yield from ((evaluation.classes[label], *row) for row in zip(*columns, strict=True))


def _prediction_rows(scored: Scored, cases: Cases) -> Rows:
    """Probabilities keep all their digits, so that confident cases rank as they did here."""
    classes, count = np.array(scored.classes, object), len(cases.labels)
    confidence = cases.log_probabilities[np.arange(count), cases.predicted]
    columns: dict[str, Any] = {
        "path": scored.names,
        "true": classes[cases.labels],
        "label": classes[cases.predicted],
        "confidence": np.exp(confidence, dtype=np.float64),
    }
    for label, name in enumerate(classes if holds_probabilities(cases) else ()):
        columns[f"p_{name}"] = cases.probability_of(label)
    columns["calibrated"] = [scored.calibrated] * count
    columns["unfamiliar"] = (
        [None] * count if scored.unfamiliar is None else map(_as_text, scored.unfamiliar)
    )
    columns["error"] = [None] * count
    if scored.fold_names:
        columns["fold"] = np.array(scored.fold_names, object)[scored.fold]
    yield tuple(columns)
    # Only now, since a caller may want just the header.
    cells = (each.tolist() if isinstance(each, np.ndarray) else each for each in columns.values())
    yield from zip(*cells, strict=True)


def _as_text(flag: bool) -> str:
    return "true" if flag else "false"
