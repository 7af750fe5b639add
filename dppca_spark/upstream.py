"""What the rows went through before a private fit.

The guarantee needs one person to change only their own rows. A step that learns from the rows, such as a scaler,
lets one person move all the others, and a search over options picks the winner by exact scores. So only steps that
are known to be row-wise may come first. All else is refused, unless the user declares it harmless.

Neither scikit-learn nor MLlib tells a step which pipeline it is in, so that is read off the call stack.
"""

import traceback
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from dppca_spark.errors import OptionError
from dppca_spark.ledger.accounts import Ledger
from dppca_spark.options import Options

SEARCH_MODULES = ("sklearn.model_selection._search", "pyspark.ml.tuning")
ROW_WISE = {
    *("Binarizer", "FeatureHasher", "Normalizer"),  # Both libraries have these.
    *("AdditiveChi2Sampler", "HashingVectorizer", "PolynomialFeatures", "make_column_selector"),
    *("Bucketizer", "DCT", "ElementwiseProduct", "HashingTF", "Interaction", "NGram", "PolynomialExpansion"),
    *("RegexTokenizer", "StopWordsRemover", "Tokenizer", "VectorAssembler", "VectorSizeHint", "VectorSlicer"),
}


def _has_public_labels(encoder: Any) -> bool:
    counts_labels = encoder.min_frequency is not None or encoder.max_categories is not None
    return not isinstance(encoder.categories, str) and not counts_labels


def _is_elementwise(step: Any) -> bool:
    """Any other function could be `X - X.mean()`."""
    return step.func is None or (isinstance(step.func, np.ufunc) and step.func.signature is None)


def _fills_a_constant(imputer: Any) -> bool:
    """Without keep_empty_features it drops a column that no row fills, so one row can decide that."""
    return imputer.strategy == "constant" and imputer.keep_empty_features and not imputer.add_indicator


# scikit-learn's steps that are row-wise with some settings.
ROW_WISE_IF: dict[str, Callable[[Any], bool]] = {
    "CountVectorizer": lambda step: step.vocabulary is not None,
    "FunctionTransformer": _is_elementwise,
    "OneHotEncoder": _has_public_labels,
    "OrdinalEncoder": _has_public_labels,
    "SimpleImputer": _fills_a_constant,
}


def check_search(private: bool, public_steps: Any) -> None:
    """Refuse a private fit that runs in a search over options."""
    if not private or public_steps:
        return
    for frame, _ in traceback.walk_stack(None):
        # In a worker process of scikit-learn, only the call that fits one candidate is on the stack.
        candidate = frame.f_code.co_name == "_fit_and_score" and frame.f_locals.get("parameters")
        if candidate or frame.f_globals.get("__name__", "").startswith(SEARCH_MODULES):
            cause = "A search chooses options by exact scores on the rows, which voids the guarantee."
            way = "Choose them on public data and fit once. If the rows are public, pass `public_steps=True`."
            raise OptionError(f"{cause} {way}")


def check_steps(options: Options) -> list[Any]:
    """Refuse a private fit after steps that are not known to be row-wise. Returns the releases of earlier PCAs.

    A row's scores follow from that row and the release, so two private fits compose.
    """
    check_search(options.private, options.public_steps)
    releases, unknown = [], []
    for step, fitted in _earlier_steps() if options.private else ():
        ours = type(fitted).__name__.endswith("PCAModel") and hasattr(fitted, "releaseJson")
        release = fitted.release if ours else getattr(fitted, "release_", None)
        if release is not None and release.privacy:
            releases.append(release)
        elif not _is_row_wise(step, options):
            unknown.append(type(step).__name__)
    if unknown and not options.public_steps:
        raise _refusal(", ".join(dict.fromkeys(unknown)))
    return releases


def check_frame(frame: Any, options: Options) -> None:
    """Refuse a Spark DataFrame whose metadata, which outlives a pipeline, shows labels that were read off the rows."""
    if not options.private or options.public_steps:
        return
    marks = {field.name.lower(): (field.metadata or {}).get("ml_attr", {}) for field in frame.schema}
    used = {*(options.columns or frame.columns), *(options.categories or ()), options.group_by}
    if options.item_column:
        used = {options.item_column, options.value_column}
    for name in used - {*options.exclude, options.privacy_unit, None}:
        mark = marks.get(str(name).lower(), {})
        elements = mark.get("attrs", {})
        # Bucketizer's labels are ordered, and Binarizer's element is named after its column. Both are row-wise.
        labelled = [mark] if mark.get("type") == "nominal" else elements.get("nominal", [])
        one_hot = [one for one in elements.get("binary", []) if one.get("name", "").lower() not in marks]
        if one_hot or any(not one.get("ord") for one in labelled):
            raise _refusal(f'an indexer or encoder, as the metadata of column "{name}" shows')


def _refusal(steps: str) -> OptionError:
    return OptionError(
        f"The input went through {steps}. If a step learns from the private rows, one row can move all others, "
        "and the guarantee is void. Let the PCA do that work: it fills missing cells, scales with "
        "`standardize=True` and encodes with `categories`. Put a step that does not feed it after it. If the "
        "steps work row by row, or learned from public data only, declare that with `public_steps=True`."
    )


def _is_row_wise(step: Any, options: Options) -> bool:
    """By the exact class, since a subclass may do anything."""
    name, module = type(step).__name__, type(step).__module__
    if module.startswith("sklearn."):
        return name in ROW_WISE or (name in ROW_WISE_IF and ROW_WISE_IF[name](step))
    if module != "pyspark.ml.feature" or name not in ROW_WISE:
        return False
    if not hasattr(step, "getHandleInvalid") or step.getHandleInvalid() != "skip":
        return True
    # It drops rows, so a count that is published would show how many were invalid.
    return (options.neighbors or (options.ledger and Ledger(options.ledger).terms().neighbors)) != "replace"


def _earlier_steps() -> Iterator[tuple[Any, Any]]:
    """The steps that the running pipelines have already fitted: each as it was given, and as it was fitted."""
    seen = set()
    for frame, _ in traceback.walk_stack(None):
        names = frame.f_locals if "fit" in frame.f_code.co_name else {}
        pipeline: Any = names.get("self")
        if _is(pipeline, "Pipeline") and id(pipeline) not in seen:
            seen.add(id(pipeline))  # Its innermost call knows how far it has come.
            if hasattr(pipeline, "getStages"):
                yield from zip(_leaves(pipeline.getStages()), _leaves(names["transformers"]), strict=False)
            else:
                done = [step for _, step in pipeline.steps[: names.get("step_idx", -1)]]
                yield from ((step, step) for step in _leaves(done))


def _leaves(steps: list[Any]) -> Iterator[Any]:
    """The steps, with each container replaced by what it holds."""
    for step in steps:
        if _is(step, "Pipeline", "PipelineModel") and hasattr(step, "stages"):
            yield from _leaves(step.getStages() if hasattr(step, "getStages") else step.stages)
        elif _is(step, "Pipeline", "FeatureUnion", "ColumnTransformer"):
            named = vars(step).get("steps") or vars(step).get("transformer_list") or step.transformers_
            yield from _leaves([part for _, part, *_ in named])
            # A function that picks a ColumnTransformer's columns may look at the rows.
            yield from (pick for *_, pick in vars(step).get("transformers", ()) if callable(pick))
        elif step is not None and not isinstance(step, str):  # "passthrough" or "drop"
            yield step


def _is(step: Any, *names: str) -> bool:
    """`isinstance`, without importing a library that may be absent."""
    theirs = [kind for kind in type(step).__mro__ if kind.__module__.startswith(("sklearn.", "pyspark."))]
    return any(kind.__name__ in names for kind in theirs)
