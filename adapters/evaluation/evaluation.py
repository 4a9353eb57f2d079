"""`evaluate`: a fitted model on images that it has never seen, or a method by cross-validation."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import get_args

import featcache
from adapters.episodes.dataset import Dataset
from adapters.evaluation.cross_validation import CrossValidation
from adapters.evaluation.design import Design, ModelOnNewImages
from adapters.evaluation.measures import differences, measures_with_intervals, named
from adapters.evaluation.notes import notes_on
from adapters.evaluation.result import Compared, Evaluation, Per
from adapters.evaluation.scored import Scored
from adapters.evaluation.subgroups import Subgroup, levels_of_cases, subgroups_of
from adapters.fitted.decisions import class_number, class_shares
from adapters.fitted.fitting import DEFAULT_METHOD
from adapters.fitted.model import Model
from adapters.fitted.predicting import load
from adapters.methods.registry import MethodArgument, Settings, choose
from adapters.scores.levels import Levels
from adapters.scores.shortcut_advice import shortcut_warnings
from adapters.scores.shortcuts import descriptive_columns, find_shortcuts
from featcache import Cache, FeatcacheError, internal
from featcache.internal import AnyPath, Table, limits

log = logging.getLogger(__name__)


def evaluate(
    fitted: AnyPath | Model | None = None,
    cache: AnyPath | None = None,
    output: AnyPath | None = None,
    *,
    folds: int | str | None = None,
    by: str | Sequence[str] | None = None,
    labels: AnyPath | Sequence[AnyPath] | None = None,
    columns: featcache.Columns = featcache.Columns(),
    target: str | None = None,
    where: "internal.Where" = None,
    positive: str | None = None,
    prevalence: Mapping[str, float] | None = None,
    per: Per = "image",
    separate_patients: bool = False,
    thumbnails: bool = False,
    root: AnyPath | None = None,
    method: MethodArgument | Sequence[MethodArgument] | None = None,
    settings: Settings | None = None,
    shots: int | None = None,
    sensitivity: Mapping[str, float] | None = None,
    model: str | None = None,
    device: str | None = None,
) -> Evaluation:
    """Score a fitted model, or cross-validate methods (docs/evaluate.md).

    `evaluate(model, cache)` scores its own cache's test split, or all of another cache. Whatever
    shares a picture or a patient with its training is left out, and counted.
    `evaluate(cache, folds=5)` scores every labelled image by a fit without its patient.

    Args:
        fitted: A model, or its file. With `folds` there is none, and the cache may stand here.
        cache: A cache or its path.
        output: A folder for evaluation.html and its tables.
        folds: How many folds; or a column, to leave out each of its values in turn.
        by: Columns, for the measures in each of their levels.
        labels: Tables of labels, splits, groups and other columns. A later one overrides an earlier.
        columns: The names of those tables' columns.
        target: The column that holds the true labels. By default the one that the model predicts.
        where: The rows to use, such as `{"view": ["PA", "AP"]}` or "view=PA,AP".
        positive: The class whose measures lead. By default the one that has a threshold, if any.
        prevalence: How common classes are among these images, as for `predict`.
        per: "group" scores patients, each by the mean of their images' probabilities.
        separate_patients: The cache's patients are not the model's, even where their ids match.
        thumbnails: Put the images of the worst mistakes in the page.
        root: Where the images are, if they have moved.
        method: With `folds`, one or several, as for `adapt`. Otherwise as for `load`.
        settings, shots, sensitivity: With `folds`, as for `fit`.
        model: Where the encoder is, for a method that needs it.
        device: "cpu", "cuda" or "cuda:N".
    """
    from adapters.evaluation.page import check_folder, write_folder

    limits.require_among(get_args(Per), per=per)
    limits.require_whole(1, None, shots=shots)
    fitted, cache = _model_and_cache(fitted, cache, folds)
    if fitted is not None:
        _refuse("needs `folds`", settings=settings, shots=shots, sensitivity=sensitivity)
        _refuse("needs `thumbnails`", root=root and not thumbnails)
    else:
        _refuse("is about a fitted model", separate_patients=separate_patients)
    tables = list(map(Path, limits.listed(labels)))
    if output:
        check_folder(Path(output), [cache, *tables])

    with Cache(cache) as opened, internal.exact_float32():
        pictures = internal.Pictures(opened, root) if thumbnails else None
        typed = [*limits.listed(by), *limits.listed(folds)]
        named = [name.strip() for text in map(str, typed) for name in (text, *text.split(","))]
        design: Design
        if fitted is not None:
            loaded = _loaded(fitted, method, device)
            target, columns = _as_fitted(loaded, opened, target, columns)
            images = internal.table_for(opened, tables, columns, target, where, named)
            any_split = any(
                text.casefold().startswith("split=") for text in internal.where_as_typed(where)
            )
            design = ModelOnNewImages(
                loaded, opened, images, target, separate_patients, model, any_split
            )
        else:
            assert folds is not None
            choices = choose(DEFAULT_METHOD if method is None else method, settings or {})
            on, at = featcache.pick_device(device, float64=True), Path(root) if root else None
            dataset = Dataset(
                opened,
                on,
                tables,
                model,
                columns=columns,
                root=at,
                target=target,
                where=where,
                other_columns=named,
            )
            design = CrossValidation(dataset, folds, choices, shots, sensitivity or {})
        by_columns = _column_names(by, design.images, opened.path)
        evaluation = _measured(design, opened, where, per, positive, prevalence or {})
        evaluation.subgroups = list(_subgroups(evaluation, design.images, by_columns))
        checked = descriptive_columns(design.images, opened, columns, target)
        each = evaluation.by_image
        evaluation.shortcuts = find_shortcuts(
            design.images,
            checked,
            each.rows,
            each.scores,
            each.labels,
            evaluation.classes,
            evaluation.positive,
        )
        evaluation.notes = notes_on(evaluation)

    table_options = {"labels": tables, "columns": columns, "target": target, "where": where}
    untested = [each for each in evaluation.shortcuts if each.column != design.fold_column]
    for warning in [*evaluation.notes, *shortcut_warnings(untested, opened.path, table_options)]:
        log.warning(warning)
    if output:
        evaluation.page = write_folder(Path(output), evaluation, pictures)
    return evaluation


def _measured(
    design: Design,
    cache: Cache,
    where: "internal.Where",
    per: Per,
    positive: str | None,
    prevalence: Mapping[str, float],
) -> Evaluation:
    """Score the images, and take each method's measures."""
    classes = design.classes
    if positive := positive or design.promised:
        positive = classes[class_number(positive, classes, "positive")]
    if prevalence and not design.model:  # a slip must not wait for the fits
        class_shares(prevalence, classes)

    by_image = design.score()
    first, *others = (
        scored.by_patient(design.images, positive) if per == "group" else scored
        for scored in by_image
    )
    cases = first.cases(prevalence)
    evaluation = Evaluation(
        model=design.model,
        dataset=cache.header.dataset.name,
        encoders=[encoder.name for encoder in design.encoders],
        target=design.target,
        where=" and ".join(internal.where_as_typed(where)),
        fold_column=design.fold_column,
        shots=design.shots,
        per=per,
        without_group=int((design.images.patient[design.selection.rows] == "").sum()),
        positive=positive,
        prevalence=prevalence,
        selection=design.selection,
        by_image=by_image[0],
        scored=first,
        cases=cases,
        metrics=named(measures_with_intervals(cases), classes, positive),
    )
    evaluation.rivals = [_rival(evaluation, scored) for scored in others]
    return evaluation


def _model_and_cache(
    fitted: AnyPath | Model | None, cache: AnyPath | None, folds: object
) -> tuple[AnyPath | Model | None, AnyPath]:
    if folds is None and fitted is not None and cache is not None:
        return fitted, cache
    given = [each for each in (fitted, cache) if each is not None]
    if folds is not None and len(given) == 1 and not isinstance(given[0], Model):
        return None, given[0]
    raise FeatcacheError(
        "Give a fitted model and a cache; or, to cross-validate, a cache alone with `folds=5`."
    )


def _refuse(because: str, **options: object) -> None:
    if idle := [name for name, value in options.items() if value]:
        raise FeatcacheError(f"`{idle[0]}` {because}, and does nothing here.")


def _loaded(
    fitted: AnyPath | Model,
    method: MethodArgument | Sequence[MethodArgument] | None,
    device: str | None,
) -> Model:
    if isinstance(fitted, Model):
        return fitted
    own_class, *others = limits.listed(method) or [None]
    if others or "," in str(own_class):
        raise FeatcacheError("A fitted model has one method. `folds` compares several.")
    return load(fitted, method=own_class, device=device)


def _as_fitted(
    model: Model, cache: Cache, target: str | None, columns: featcache.Columns
) -> tuple[str | None, featcache.Columns]:
    """The model's own target, read as it was for the fit, unless the user says otherwise."""
    fitted = model.description
    if columns.label:
        return target, columns
    if not fitted.target:
        layout = cache.header.dataset.layout
        others = [n for n in cache.images.columns if not layout or n not in layout.label_columns]
        return target or internal.same_but_for_case(fitted.label_column or "", others), columns
    if not (columns.finding or columns.several):
        columns = replace(columns, finding=fitted.finding, several=fitted.several)
    return target or fitted.target, columns


def _column_names(by: str | Sequence[str] | None, images: Table, where: Path) -> list[str]:
    """From names, or texts with commas between them. A column's own name may hold a comma too."""
    names = []
    for text in limits.listed(by):
        parts = [text] if text in images.column_names else text.split(",")
        names += [internal.column_named(images, part.strip(), where) for part in parts]
    return list(dict.fromkeys(names))


def _rival(evaluation: Evaluation, scored: Scored) -> Compared:
    classes, positive = evaluation.classes, evaluation.positive
    cases = scored.cases(evaluation.prevalence)
    metrics = named(measures_with_intervals(cases), classes, positive)
    return Compared(
        scored, cases, metrics, named(differences(evaluation.cases, cases), classes, positive)
    )


def _subgroups(evaluation: Evaluation, images: Table, by: list[str]) -> Iterator[Subgroup]:
    scored, cases = evaluation.scored, evaluation.cases
    classes, positive = evaluation.classes, evaluation.positive
    if column := evaluation.fold_column:
        # Each site was scored by one model that saw none of it, so its patients are independent.
        sites, independent = Levels(scored.fold_names, scored.fold), replace(cases, inflation=1.0)
        yield from subgroups_of(column, sites, independent, classes, positive)
    for column in by:
        if column != evaluation.fold_column:
            levels = levels_of_cases(column, images, evaluation.by_image, scored)
            yield from subgroups_of(column, levels, cases, classes, positive)
