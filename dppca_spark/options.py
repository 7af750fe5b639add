"""The options of a fit, defined once.

Python's keywords, the flags, the keys of a job file, the parameters of both `PCA` classes and the reference's table
all follow from `Options`. To add an option, add a field, and run scripts/reference.py.
"""

from __future__ import annotations

import ast
import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator

from dppca_spark import errors
from dppca_spark.core.promise import Budget, paper_mu
from dppca_spark.core.signs import SIGNS, AnySign, CustomSign, Sign
from dppca_spark.errors import DPPCAError, OptionError, suggestion
from dppca_spark.values import MAX_WIDTH, MOST, Kind, read

DEFAULT_DELTA = 1e-9  # Well below 1 / people for any table of people.
MAX_CELLS, MAX_GROUPS = 250_000, 100  # A larger histogram could not be read.
LENGTHS = (1e-140, 1e140)  # A radius is squared and summed over many pairs, within a float's range.
ONLY_GDPPCA = {"sign", "radius", "inner_radius", "pairs", "group_size"}  # To give one selects g-DPPCA.
ONLY_PRIVATE = "epsilon delta estimator neighbors calibration shares ledger start_from min_rows".split()  # noqa: SIM905
EXACT_ESTIMATORS = {"kendall": {"estimator": "kendall"}, "covariance": {"estimator": "classical"}}

# The headings of `fit --help`, in order.
PRIVACY, ANALYSIS, COLUMNS = "privacy", "analysis", "columns"
REPEATS, GDPPCA, OTHER, READING = "repeated releases", "g-DPPCA", "less common", "reading the input"


class About(NamedTuple):
    """What the interfaces need to know of an option."""

    kind: Kind
    help: str
    heading: str = OTHER
    limits: tuple[float, float] | None = None
    default: Any = None


def _option(*about: Any, default: Any = None, alias: str | None = None) -> Any:
    field = Field(default, alias=alias)
    field.metadata.append(About(*about)._replace(default=default))
    return field


class Reading(BaseModel):
    """How an input is to be read. What is left unset is detected from the input."""

    model_config = ConfigDict(frozen=True, hide_input_in_errors=True, defer_build=True)

    format: str | None = _option("format", "a source for Spark's own reader, such as delta", READING)
    reader_options: dict[str, str] = _option("settings", "settings for that reader", READING, default={})
    schema_: str | None = _option("text", "its columns, as in 'age INT'", READING, alias="schema")
    where: str | None = _option("text", "a Spark SQL condition that each row must meet", READING)
    delimiter: str | None = _option("delimiter", "a CSV's delimiter (default: as in the header)", READING)
    encoding: str | None = _option("encoding", "a CSV's encoding, such as cp1251", READING)
    decimal: str | None = _option(("point", "comma"), "a CSV's decimal mark (default: detected)", READING)
    skip_rows: int | None = _option("integer", "lines to skip at the top of a CSV", READING, (0, MOST))
    names: tuple[str, ...] | None = _option("header", "the columns of a CSV that has no header", READING)
    escape: str | None = _option(("quote", "backslash"), "what precedes a quote in a CSV's cell", READING)

    @field_validator("*", mode="plain")
    @classmethod
    def _read(cls, value: Any, info: ValidationInfo) -> Any:
        about = ABOUT[str(info.field_name).rstrip("_")]
        return read(about.kind, value, about.limits)

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        """Checked options, or one OptionError that lists all that is wrong. None stands for the default.

        >>> Options.of({"epsilon": 1, "sign": "winsor", "radius": 3}).resolved().estimator
        'kendall'
        """
        names = [name.rstrip("_") for name in cls.model_fields]
        unknown = [name for name in given if name not in names]
        bad = {name: f'There is no option "{name}".{suggestion(name, names)}' for name in unknown}
        # An iterator could be read only once, and the good values are read again if others are bad.
        values = {name: list(one) if isinstance(one, Iterator) else one for name, one in given.items()}
        values = {name: one for name, one in values.items() if one is not None and name in names}
        try:
            options = cls.model_validate(values)
        except ValidationError as failed:
            bad |= {str(one["loc"][0]): f"`{one['loc'][0]}` {one['ctx']['error']}" for one in failed.errors()}
            options = cls.model_validate({name: one for name, one in values.items() if name not in bad})
        # A rule that names an unreadable option would only repeat the complaint.
        conflicts = [text for text in options._conflicts() if not bad.keys() & re.findall(r"`(\w+)", text)]
        _refuse([*bad.values(), *conflicts])
        return options

    @property
    def schema(self) -> str | None:  # type: ignore[override]
        """pydantic keeps this name from being a field's."""
        return self.schema_

    def _conflicts(self) -> Iterator[str]:
        if self.format is None and (self.reader_options or self.schema):
            yield "`schema` and `reader_options` are for Spark's own readers. Name one with `format`."


class Options(Reading):
    """All that a user can ask of a fit. Make it with `of`, and settle the open defaults with `resolved`."""

    epsilon: float | None = _option("number", "the budget; smaller is more private", PRIVACY, (1e-6, 1e6))
    delta: float | None = _option("number", "its second part (default: the ledger's, or 1e-9)", PRIVACY)
    privacy_unit: str | None = _option("column", "ID column, if a person has several rows", PRIVACY)
    per_unit: str | None = _option(("rows", "mean"), "use all rows (default) or each person's mean", PRIVACY)
    k: int | float = _option("k", "directions, or a share such as 0.9", ANALYSIS, default=2)
    standardize: bool = _option("flag", "divide each column by its spread", ANALYSIS, default=False)
    estimator: str | None = _option(
        ("classical", "robust", "kendall"),
        "classical (default) is ordinary PCA; robust and kendall, which is g-DPPCA, resist outliers",
        ANALYSIS,
    )
    histogram: bool = _option("flag", "also release a histogram of two scores", ANALYSIS, default=False)
    columns: tuple[str, ...] | None = _option("names", "columns to use (default: all numeric)", COLUMNS)
    exclude: tuple[str, ...] = _option("names", "columns to leave out", COLUMNS, default=())
    categories: Any = _option("categories", "columns of labels, listed or found privately", COLUMNS)
    missing_values: Any = _option("codes", "numbers that stand for a missing cell", COLUMNS)
    item_column: str | None = _option("column", "long form: the column that names an item", COLUMNS)
    value_column: str | None = _option("column", "long form: values to sum by person and item", COLUMNS)
    ledger: str | None = _option("path", "ledger that keeps the total that is spent", REPEATS)
    release_id: str | None = _option("text", "a rerun with this name costs nothing", REPEATS)
    partition: str | None = _option("value", "the one partition of the ledger to read", REPEATS)
    start_from: Any = _option("release", "earlier release whose centre and scales to reuse", REPEATS)
    sign: Any = _option(SIGNS, "how a difference of two rows is bounded", GDPPCA, default="spherical")
    radius: float | None = _option("number", "public radius of every sign but spherical", GDPPCA, LENGTHS)
    inner_radius: float | None = _option("number", "inner radius of shell and redescending", GDPPCA, LENGTHS)
    pairs: str = _option(("auto", "all", "groups"), "which pairs of rows to use", GDPPCA, default="auto")
    group_size: int = _option("integer", "rows in a group of pairs", GDPPCA, (2, MOST), default=64)
    calibration: str = _option(("analytic", "paper"), "paper adds more noise", GDPPCA, default="analytic")
    method: str = _option(("private", "kendall", "covariance"), "only private adds noise", default="private")
    neighbors: str | None = _option(("add-remove", "replace"), "replace publishes the exact count of people")
    on_invalid: str | None = _option(("fill", "skip", "error"), "what a missing cell does (default: fill)")
    scale: Any = _option("scale", "public divisors, one for each column or by name")
    center: bool = _option("flag", "also release a centre; only g-DPPCA can do without", default=False)
    scree: bool = _option("flag", "also release the variances along the directions", default=False)
    bins: int | None = _option("integer", "the histogram's cells along each axis", OTHER, (2, 500))
    group_by: str | None = _option("column", "column of labels that split the histogram")
    groups: tuple[str, ...] | None = _option("labels", "the public list of those labels")
    shares: dict[str, float] | None = _option("shares", "weights that split the budget among the steps")
    align_to: Any = _option("release", "earlier release whose signs the directions follow")
    title: str | None = _option("text", "what the data is, for the release and the report")
    min_rows: int | None = _option("integer", "stop if the count of people is lower", OTHER, (1, MOST))
    max_columns: int | None = _option("integer", "choose so many columns at most", OTHER, (1, MAX_WIDTH))
    items: tuple[str, ...] | None = _option("items", "long form: public items, or a file with one a line")
    public_steps: bool = _option("flag", "declare that earlier steps learned nothing private", default=False)

    @property
    def private(self) -> bool:
        return self.method == "private"

    @property
    def spatial_sign(self) -> AnySign:
        if isinstance(self.sign, CustomSign):
            return self.sign
        return Sign(self.sign, self.radius or 1.0, self.inner_radius or 0.0)

    @property
    def bars_choice(self) -> str | None:
        """Why a fit with these resolved options cannot choose its columns, and the way out. None if it can."""
        if not self.private or self.estimator != "classical":
            return 'only a private fit with `estimator="classical"` chooses columns. Use that'
        if self.per_unit == "rows":
            return 'columns are chosen only for each person\'s mean row. Ask for that with `per_unit="mean"`'
        barring = [name for name in ("standardize", "scale", "group_by", "shares") if getattr(self, name)]
        return f"columns cannot be chosen with `{barring[0]}`. Drop it" if barring else None

    def resolved(
        self,
        neighbors: str | None = None,
        delta: float | None = None,
        estimator: str | None = None,
        per_unit: str | None = None,
    ) -> Options:
        """A checked copy with every default settled. The arguments are the ledger's and those of `start_from`.

        `per_unit` is "rows" only where people's own rows are analysed. Without a unit, and in long form, it is "mean".
        """
        options = self._settled(neighbors, delta, estimator, per_unit)
        _refuse(list(options._rules()))
        return options

    def recorded(self) -> dict[str, Any]:
        """What a ledger keeps, to tell whether a rerun asks for the same. Reader options may hold a password."""
        apart = ("ledger", "release_id", "epsilon", "delta", "privacy_unit", "reader_options")
        values = {name: getattr(self, name) for name in ABOUT if name not in apart}
        if self.items:
            digest = hashlib.sha256(json.dumps(self.items).encode()).hexdigest()
            values["items"] = f"{len(self.items)} items, sha256 {digest}"
        if isinstance(self.sign, CustomSign):
            values["sign"] = f"custom, bound {self.sign.bound:g}"
        return json.loads(json.dumps(values, default=lambda release: "a release in memory"))

    def _settled(self, neighbors: Any, delta: Any, estimator: Any, per_unit: Any) -> Options:
        if self.model_fields_set & ONLY_GDPPCA or self.calibration == "paper":
            estimator = "kendall"
        one_row_each = self.privacy_unit is None or self.item_column is not None
        defaults = {
            "neighbors": neighbors or "add-remove",
            "delta": delta or DEFAULT_DELTA,
            "estimator": estimator or "classical",
            "per_unit": "mean" if one_row_each or per_unit == "mean" else "rows",
            "on_invalid": "fill",
        }
        if not self.private:
            defaults = {"neighbors": "replace", "per_unit": "mean", "on_invalid": "error"}
        update = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        return self.model_copy(update=update | EXACT_ESTIMATORS.get(self.method, {}))

    def _conflicts(self) -> Iterator[str]:
        yield from super()._conflicts()
        for name in ONLY_PRIVATE if not self.private else ():
            # Exact methods have always accepted estimator="kendall", as it was the default.
            harmless = (ABOUT[name].default, "kendall", *EXACT_ESTIMATORS[self.method].values())
            if getattr(self, name) not in harmless:
                yield f'`method="{self.method}"` is not private, and takes no `{name}`. Drop one of them.'
        # What an earlier release will settle is checked by `resolved`.
        yield from (self if self.start_from else self._settled(None, None, None, None))._rules()

    def _rules(self) -> Iterator[str]:
        """The rules between options that are broken. None of them needs the table."""
        for rules in (_general_rules, _people_rules, _histogram_rules, _sign_rules):
            yield from (text for text, broken in rules(self).items() if broken)
        try:
            if self.epsilon is not None and self.delta is not None:
                budget = Budget(self.epsilon, self.delta)
                if self.calibration == "paper":
                    paper_mu(budget)
            if isinstance(self.sign, CustomSign):
                _try_out(self.sign)
        except OptionError as error:
            yield str(error)


# Every option, by the name that users give it.
ABOUT: dict[str, About] = {name.rstrip("_"): one.metadata[-1] for name, one in Options.model_fields.items()}
READING_OPTIONS = [name for name in ABOUT if ABOUT[name].heading == READING]
FIT_OPTIONS = [name for name in ABOUT if name not in READING_OPTIONS]
Rules = dict[str, Any]  # What to say, and whether it has to be said.


def _general_rules(o: Options) -> Rules:
    unlisted = None in (o.categories or {}).values() or (o.item_column and not o.items)
    return {
        "A private fit needs `epsilon`, such as `epsilon=1`.": o.private and o.epsilon is None,
        "`release_id` needs a `ledger` to keep the release.": o.release_id and not o.ledger,
        "`partition` needs a `ledger` that has a partition column.": o.partition and not o.ledger,
        'A share for `k` needs `estimator="classical"`.': o.k < 1 and o.estimator in ("robust", "kendall"),
        "`columns` is empty. Name some, or drop it to use every numeric column.": o.columns == (),
        "An exact `method` needs the labels of `categories`, and `items`, listed.": unlisted
        and not o.private,
        "With `standardize=True`, give `scale` by name.": o.standardize and isinstance(o.scale, tuple),
    }


def _people_rules(o: Options) -> Rules:
    unit, rows, features = o.privacy_unit, o.per_unit == "rows", {*(o.columns or ()), *(o.categories or ())}
    rules = {
        "The column of `privacy_unit` cannot be in `columns` or `categories`.": unit in features,
        '`per_unit="rows"` needs the ID column. Name it with `privacy_unit`.': rows and unit is None,
        'An exact `method` protects nobody. Drop `per_unit="rows"` and `privacy_unit`.': rows
        and not o.private,
        'g-DPPCA can analyse only each person\'s mean row. Ask for that with `per_unit="mean"`, or analyse all rows '
        'with `estimator="classical"` or `estimator="robust"`.': rows and o.estimator == "kendall",
    }
    if o.item_column is None:
        return rules | {"`value_column` and `items` need `item_column`.": o.value_column or o.items}
    repeated = len({unit or "", o.item_column, o.value_column}) < 3
    others = features or o.exclude or o.group_by
    return rules | {
        "`item_column` needs `privacy_unit`: the column that says whose a record is.": unit is None,
        "`privacy_unit`, `item_column` and `value_column` must name different columns.": repeated,
        "In long form each person becomes one row. Drop `per_unit`.": rows,
        "In long form the items are the columns. Drop `columns`, `exclude`, `categories` and `group_by`.": others,
    }


def _histogram_rules(o: Options) -> Rules:
    groups, shares = len(o.groups or [""]), o.shares or {}
    unasked = not o.histogram and ("histogram" in shares or ("scree" in shares and not o.scree))
    return {
        "The histogram is of two scores, so it needs `k` of 2 or more.": o.histogram and o.k == 1,
        "`bins` and `group_by` need `histogram=True`.": (o.bins or o.group_by) and not o.histogram,
        "`group_by` and `groups`, its public labels, go together.": bool(o.group_by) != bool(o.groups),
        "The column of `group_by` cannot be in `columns` too.": o.group_by in (o.columns or ()),
        f"`groups` can hold {MAX_GROUPS} labels at most.": groups > MAX_GROUPS,
        f"Choose fewer `bins`: the most is {MAX_CELLS:,} cells.": (o.bins or 0) ** 2 * groups > MAX_CELLS,
        "`shares` names a step that is not asked for. Add `scree=True` or `histogram=True`, or drop it.": unasked,
    }


def _sign_rules(o: Options) -> Rules:
    sign, other = o.spatial_sign.name, o.estimator in ("classical", "robust")
    rules = {
        "Only g-DPPCA takes a `sign`. Drop it, or change `estimator` or `method`.": other
        and sign != "spherical",
        "`inner_radius` must be below `radius`.": o.radius and (o.inner_radius or 0) >= o.radius,
    }
    needs = {"radius": sign not in ("spherical", "custom"), "inner_radius": sign in ("shell", "redescending")}
    for name, needed in needs.items():
        given = getattr(o, name) is not None
        rules[f"The {sign} sign needs `{name}`, chosen without looking at the data."] = needed and not given
        rules[f"The {sign} sign takes no `{name}`. Drop it, or choose another `sign`."] = given and not needed
    return rules


def _try_out(sign: CustomSign) -> None:
    """Try a user's xi on made-up distances. This catches slips; it cannot prove that xi is elementwise."""
    if not (isinstance(sign.bound, float) and LENGTHS[0] <= sign.bound <= LENGTHS[1]):
        raise OptionError(f"A sign's bound must be a number from {LENGTHS[0]:g} to {LENGTHS[1]:g}.")
    r = np.geomspace(1e-6, 1e6, 49)
    with np.errstate(all="ignore"):
        apart = np.concatenate([sign.length(np.array([one])) for one in r])
        together = [np.roll(sign.length(np.roll(r, shift)), -shift) for shift in range(len(r))]
    if not np.allclose(together, apart, atol=1e-12):
        raise OptionError("xi must be elementwise: each length must follow from its own distance alone.")


def _refuse(problems: list[str]) -> None:
    if problems:
        raise OptionError("\n".join(problems))


def reword(text: str, spell: Callable[[str, Any], str | None]) -> str:
    """The text with each `name` or `name=value` as `spell(name, value)` writes it, where that is not None.

    A name that stands alone has the value `...`.
    """

    def respelled(found: re.Match[str]) -> str:
        try:
            return spell(found[1], ast.literal_eval(found[2] or "...")) or found[0]
        except (ValueError, SyntaxError, TypeError):
            return found[0]

    return re.sub(r"`(\w+)(?:=([^`]+))?`", respelled, text)


@contextmanager
def reworded(spell: Callable[[str, Any], str | None]) -> Iterator[None]:
    """Within it, errors and warnings name options as `spell` does. It also serves as a decorator."""
    before = errors.WORDING.set(lambda text: reword(text, spell))
    try:
        yield
    except DPPCAError as error:
        error.args = (reword(str(error), spell),)
        raise
    finally:
        errors.WORDING.reset(before)
