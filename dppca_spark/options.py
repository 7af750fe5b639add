"""The options of a fit, defined once.

Python's keywords, the flags, the keys of a job file, the parameters of both `PCA` classes and the reference's table
all follow from `Options`. To add an option, add a field, and run scripts/reference.py.

In order: the types of the values, the options, the rules between options, and their names in messages.
"""

import ast
import datetime
import hashlib
import json
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Real
from typing import Annotated, Any, Literal, NamedTuple, Self, Union, get_args, get_origin, get_type_hints

import numpy as np
from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, InstanceOf, Strict, ValidationError

from dppca_spark import files
from dppca_spark.core.promise import Budget, paper_mu
from dppca_spark.core.signs import SIGNS, AnySign, CustomSign, Sign
from dppca_spark.errors import WORDING, DPPCAError, OptionError, suggestion

MAX_WIDTH = 4096  # A release grows as the square of its columns.
MAX_ITEMS = 2**20  # The widest table whose columns can be chosen among.
MOST = 10**18  # Whole numbers fit in 64 bits.
DEFAULT_DELTA = 1e-9  # Well below 1 / people for any table of people.
MAX_CELLS, MAX_GROUPS = 250_000, 100  # A larger histogram could not be read.
SHORTEST, LONGEST = 1e-140, 1e140  # A radius is squared and summed over many pairs, within a float's range.
ONLY_GDPPCA = {"sign", "radius", "inner_radius", "pairs", "group_size"}  # To give one selects g-DPPCA.
ONLY_PRIVATE = "epsilon delta estimator neighbors calibration shares ledger start_from min_rows".split()  # noqa: SIM905
DEFAULTS: dict[str, Any] = {"neighbors": "add-remove", "delta": DEFAULT_DELTA, "estimator": "classical"}
DEFAULTS |= {"per_unit": "rows", "on_invalid": "fill"}
EXACT_DEFAULTS = {"neighbors": "replace", "per_unit": "mean", "on_invalid": "error"}
EXACT_ESTIMATORS = {"kendall": {"estimator": "kendall"}, "covariance": {"estimator": "classical"}}
DELIMITERS = {"tab": "\t", "space": " ", "comma": ",", "semicolon": ";", "pipe": "|"}
DELIMITERS |= {"\\t": "\t", "\\x01": "\x01", "\\x1f": "\x1f"}
ESTIMATORS_HELP = "classical (default) is ordinary PCA; robust and kendall, which is g-DPPCA, resist outliers"

# The headings of `fit --help`, in order.
PRIVACY, ANALYSIS, COLUMNS = "privacy", "analysis", "columns"
REPEATS, GDPPCA, OTHER, READING = "repeated releases", "g-DPPCA", "less common", "reading the input"


def column_name(value: Any) -> str:
    """pandas names a column under two header rows by a tuple, and pads one of a single level with ""."""
    if value is None or not isinstance(value, Hashable):
        raise ValueError("should name a column")
    return str(value[0] if isinstance(value, tuple) and value and not any(value[1:]) else value)


def by_name(value: Any) -> Any:
    """A mapping or a Series as a dict, and anything else as it is. With pandas' default index, a Series is a list."""
    return dict(value) if hasattr(value, "keys") and [*value.keys()] != [*range(len(value))] else value


def _label(value: Any) -> str:
    """A missing label, however it is spelled, marks the missing cells."""
    missing = value is None or (not isinstance(value, str) and str(value) in ("nan", "NaT"))
    return "<NA>" if missing else str(value)


def _listed(value: Any) -> Any:
    if isinstance(value, set | frozenset):
        raise ValueError("should be a list, as a set has no order")
    return [value] if isinstance(value, str | Real) else value


def _distinct(items: tuple[str, ...]) -> tuple[str, ...]:
    if twice := [item for item, count in Counter(items).items() if count > 1]:
        raise ValueError(f'has "{twice[0]}" twice')
    return items


def _path(value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or value == "":
        raise ValueError("should be a path or URI")
    return os.fspath(value)


def _lines(value: Any) -> Any:
    """A path stands for the lines of its file."""
    if not isinstance(value, str | os.PathLike):
        return value
    text = files.read_bytes(value, 256 * MAX_ITEMS).decode("utf-8-sig")
    return [line for line in re.split("[\r\n]", text) if line.strip()]


def _categories(value: Any) -> Any:
    """None asks for the labels to be found. TOML has no None, so a job file writes `region = true`."""
    if isinstance(value, Mapping):
        return {name: None if labels is True else labels for name, labels in value.items()}
    return dict.fromkeys(map(column_name, _listed(value))) if isinstance(value, Iterable) else value


def _delimiter(value: str) -> str:
    mark = DELIMITERS.get(value.lower(), value)
    if not re.fullmatch("whitespace|[^a-zA-Z0-9]", mark) or not mark.isascii() or mark in '"\r\n\0':
        raise ValueError("should be one punctuation character, tab, space or whitespace")
    return mark


def _encoding(name: str) -> str:
    try:
        "a".encode(name)  # It also refuses the codecs that are not for text, such as base64.
    except LookupError:
        raise ValueError("should be an encoding such as utf-8 or cp1252") from None
    return name


def _as_text(value: Any) -> Any:
    """A partition may be a number or a date, and a job file may give `header = true`. Spark takes text."""
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, Real | datetime.date) else value


# The types of the options. Each gives a value its one normal form, whether it came from Python, a flag, a job file
# or a stage. They are strict, so that True is no number and "no" is no flag, but numpy's numbers count as Python's.
NUMPY = BeforeValidator(lambda value: value.item() if isinstance(value, np.generic) else value)
LISTED = BeforeValidator(_listed)  # One value may stand for a list of one.
DISTINCT, NOT_EMPTY = AfterValidator(_distinct), Field(min_length=1)

Flag = Annotated[bool, Strict(), NUMPY]
Whole = Annotated[int, Field(strict=True, le=MOST), NUMPY]
Number = Annotated[float, Field(strict=True, allow_inf_nan=False), NUMPY]
Share = Annotated[Number, Field(lt=1)]
Positive = Annotated[Number, Field(gt=0)]
Weight = Annotated[Number, Field(ge=1e-6, le=1e6)]
Text = Annotated[str, NOT_EMPTY]
Key = Annotated[Text, BeforeValidator(_as_text)]
Path = Annotated[Any, AfterValidator(_path)]
Earlier = Annotated[Any, AfterValidator(lambda given: given if hasattr(given, "with_k") else _path(given))]
Name = Annotated[str, BeforeValidator(column_name)]
Names = Annotated[tuple[Name, ...], LISTED, DISTINCT]
Labels = Annotated[tuple[Annotated[Any, AfterValidator(_label)], ...], NOT_EMPTY, LISTED, DISTINCT]
Items = Annotated[Labels, BeforeValidator(_lines)]
Categories = Annotated[dict[Name, Labels | None], BeforeValidator(_categories)]
Numbers = Annotated[tuple[Number, ...], LISTED]
Codes = Annotated[dict[Name, Numbers] | Numbers, BeforeValidator(by_name)]
Scale = Annotated[dict[Name, Positive] | tuple[Positive, ...], LISTED, BeforeValidator(by_name)]
Shares = dict[Literal["scale", "directions", "center", "scree", "histogram"], Weight]
Format = Annotated[Text, AfterValidator(lambda name: name if "." in name else name.lower())]
Settings = dict[Name, Annotated[str, BeforeValidator(_as_text)]]
Delimiter = Annotated[str, AfterValidator(_delimiter)]
Encoding = Annotated[str, AfterValidator(_encoding)]
COMMAS = BeforeValidator(lambda names: names.split(",") if isinstance(names, str) else _listed(names))
Heading = Annotated[str, AfterValidator(lambda name: unicodedata.normalize("NFC", name.strip())), NOT_EMPTY]
Header = Annotated[tuple[Heading, ...], NOT_EMPTY, COMMAS, DISTINCT]
SignName: Any = Literal[SIGNS]


class About(NamedTuple):
    """What the interfaces need to know of an option."""

    kind: Any
    """Its type, or the first of its types."""
    help: str
    heading: str = ""
    default: Any = None

    @property
    def choices(self) -> tuple[str, ...]:
        return get_args(self.kind) if get_origin(self.kind) is Literal else ()


def option(text: str, heading: str = OTHER, default: Any = None, **limits: Any) -> Any:
    """A field, with its line of help and the heading under which that stands."""
    return Field(default, description=text, title=heading, **limits)


class Reading(BaseModel, frozen=True, hide_input_in_errors=True, defer_build=True):
    """How an input is to be read. What is left unset is detected from the input."""

    format: Format | None = option("a source for Spark's own reader, such as delta", READING)
    reader_options: Settings = option("settings for that reader", READING, {})
    schema_: Text | None = option("its columns, as in 'age INT'", READING, alias="schema")
    where: Text | None = option("a Spark SQL condition that each row must meet", READING)
    delimiter: Delimiter | None = option("a CSV's delimiter (default: as in the header)", READING)
    encoding: Encoding | None = option("a CSV's encoding, such as cp1251", READING)
    decimal: Literal["point", "comma"] | None = option("a CSV's decimal mark (default: detected)", READING)
    skip_rows: Whole | None = option("lines to skip at the top of a CSV", READING, ge=0)
    names: Header | None = option("the columns of a CSV that has no header", READING)
    escape: Literal["quote", "backslash"] | None = option("what precedes a quote in a CSV's cell", READING)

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
        values = {name: one for name, one in values.items() if one is not None}
        try:
            options = cls.model_validate(values)
        except ValidationError as failed:
            # Each of an option's types complains. The one that got furthest into the value says most.
            for fault in sorted(failed.errors(), key=lambda fault: -len(fault["loc"])):
                name, cause = str(fault["loc"][0]), re.sub(r"^(Value error,|\w+) ", "", fault["msg"])
                cause = "is empty" if "too_short" in fault["type"] else cause.replace("tuple", "list")
                bad.setdefault(name, f"`{name}` {cause}.")
            options = cls.model_validate({name: one for name, one in values.items() if name not in bad})
        # A rule that names an unreadable option would only repeat the complaint.
        conflicts = [text for text in options._conflicts() if not bad.keys() & re.findall(r"`(\w+)", text)]
        refuse([*bad.values(), *conflicts])
        return options

    @property
    def schema(self) -> str | None:  # type: ignore[override]
        """pydantic keeps this name from being a field's."""
        return self.schema_

    def _conflicts(self) -> Iterator[str]:
        if self.format is None and (self.reader_options or self.schema):
            yield "`schema` and `reader_options` are for Spark's own readers. Name one with `format`."


class Options(Reading, frozen=True):
    """All that a user can ask of a fit. Make it with `of`, and settle the open defaults with `resolved`."""

    epsilon: Number | None = option("the budget; smaller is more private", PRIVACY)
    delta: Number | None = option("its second part (default: the ledger's, or 1e-9)", PRIVACY)
    privacy_unit: Name | None = option("ID column, if a person has several rows", PRIVACY)
    per_unit: Literal["rows", "mean"] | None = option("use all rows (default) or each person's mean", PRIVACY)
    k: Whole | Share = option("directions, or a share such as 0.9", ANALYSIS, 2, gt=0, le=MAX_WIDTH)
    standardize: Flag = option("divide each column by its spread", ANALYSIS, False)
    estimator: Literal["classical", "robust", "kendall"] | None = option(ESTIMATORS_HELP, ANALYSIS)
    histogram: Flag = option("also release a histogram of two scores", ANALYSIS, False)
    columns: Names | None = option("columns to use (default: all numeric)", COLUMNS, min_length=1)
    exclude: Names = option("columns to leave out", COLUMNS, ())
    categories: Categories | None = option("columns of labels, listed or found privately", COLUMNS)
    missing_values: Codes | None = option("numbers that stand for a missing cell", COLUMNS)
    item_column: Name | None = option("long form: the column that names an item", COLUMNS)
    value_column: Name | None = option("long form: values to sum by person and item", COLUMNS)
    ledger: Path | None = option("ledger that keeps the total that is spent", REPEATS)
    release_id: Text | None = option("a rerun with this name costs nothing", REPEATS)
    partition: Key | None = option("the one partition of the ledger to read", REPEATS)
    start_from: Earlier | None = option("earlier release whose centre and scales to reuse", REPEATS)
    sign: SignName | InstanceOf[CustomSign] = option("how a difference is bounded", GDPPCA, "spherical")
    radius: Number | None = option("public radius of every sign but spherical", GDPPCA)
    inner_radius: Number | None = option("inner radius of shell and redescending", GDPPCA)
    pairs: Literal["auto", "all", "groups"] = option("which pairs of rows to use", GDPPCA, "auto")
    group_size: Whole = option("rows in a group of pairs", GDPPCA, 64, ge=2)
    calibration: Literal["analytic", "paper"] = option("paper adds more noise", GDPPCA, "analytic")
    method: Literal["private", "kendall", "covariance"] = option("only private adds noise", OTHER, "private")
    neighbors: Literal["add-remove", "replace"] | None = option("replace publishes the exact count of people")
    on_invalid: Literal["fill", "skip", "error"] | None = option("what a missing cell does (default: fill)")
    scale: Scale | None = option("public divisors, one for each column or by name")
    center: Flag = option("also release a centre; only g-DPPCA can do without", OTHER, False)
    scree: Flag = option("also release the variances along the directions", OTHER, False)
    bins: Whole | None = option("the histogram's cells along each axis", ge=2)
    group_by: Name | None = option("column of labels that split the histogram")
    groups: Labels | None = option("the public list of those labels", max_length=MAX_GROUPS)
    shares: Shares | None = option("weights that split the budget among the steps")
    align_to: Earlier | None = option("earlier release whose signs the directions follow")
    title: Text | None = option("what the data is, for the release and the report")
    min_rows: Whole | None = option("stop if the count of people is lower", ge=1)
    max_columns: Whole | None = option("choose so many columns at most", ge=1, le=MAX_WIDTH)
    items: Items | None = option("long form: public items, or a file with one a line", max_length=MAX_ITEMS)
    public_steps: Flag = option("declare that earlier steps learned nothing private", OTHER, False)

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

    def resolved(self, **lent: Any) -> Self:
        """A checked copy with every default settled.

        A ledger may lend `neighbors` and `delta`, and `start_from` may lend `estimator` and `per_unit`. That is "rows"
        only where people's own rows are analysed. Without a unit, and in long form, it is "mean".
        """
        options = self._settled(lent)
        refuse(list(options._rules()))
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

    def _settled(self, lent: Mapping[str, Any]) -> Self:
        defaults = DEFAULTS | {name: value for name, value in lent.items() if value}
        if self.model_fields_set & ONLY_GDPPCA or self.calibration == "paper":
            defaults["estimator"] = "kendall"
        if self.privacy_unit is None or self.item_column is not None:
            defaults["per_unit"] = "mean"
        defaults = defaults if self.private else EXACT_DEFAULTS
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
        yield from (self if self.start_from else self._settled({}))._rules()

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


def described(model: type[Reading]) -> Iterator[tuple[str, About]]:
    """Each option of a model, by the name that users give it."""
    types = get_type_hints(model, include_extras=True)
    for name, field in model.model_fields.items():
        kind = get_args(types[name])[0] if get_origin(types[name]) is Union else types[name]
        yield field.alias or name, About(kind, field.description or "", field.title or "", field.default)


ABOUT = dict(described(Options))
READING_OPTIONS = [name for name in ABOUT if ABOUT[name].heading == READING]
FIT_OPTIONS = [name for name in ABOUT if name not in READING_OPTIONS]
Rules = dict[str, Any]  # What to say, and whether it has to be said.


def _general_rules(o: Options) -> Rules:
    unlisted = not o.private and (None in (o.categories or {}).values() or (o.item_column and not o.items))
    return {
        "A private fit needs `epsilon`, such as `epsilon=1`.": o.private and o.epsilon is None,
        "`release_id` and `partition` need a `ledger`.": (o.release_id or o.partition) and not o.ledger,
        'A share for `k` needs `estimator="classical"`.': o.k < 1 and o.estimator in ("robust", "kendall"),
        "An exact `method` needs the labels of `categories`, and `items`, listed.": unlisted,
        "With `standardize=True`, give `scale` by name.": o.standardize and isinstance(o.scale, tuple),
    }


def _people_rules(o: Options) -> Rules:
    unit, rows, features = o.privacy_unit, o.per_unit == "rows", {*(o.columns or ()), *(o.categories or ())}
    rules = {
        "The column of `privacy_unit` cannot be in `columns` or `categories`.": unit in features,
        '`per_unit="rows"` needs the ID column. Name it with `privacy_unit`.': rows and unit is None,
        'An exact `method` takes no `per_unit="rows"`. Drop it, and `privacy_unit`.': rows and not o.private,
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
        f"Choose fewer `bins`: the most is {MAX_CELLS:,} cells.": (o.bins or 0) ** 2 * groups > MAX_CELLS,
        "`shares` names a step that is not asked for. Add `scree=True` or `histogram=True`, or drop it.": unasked,
    }


def _sign_rules(o: Options) -> Rules:
    sign, radii = o.spatial_sign.name, [one for one in (o.radius, o.inner_radius) if one is not None]
    misplaced = sign != "spherical" and o.estimator in ("classical", "robust")
    rules = {
        "Only g-DPPCA takes a `sign`. Drop it, or change `estimator` or `method`.": misplaced,
        "`inner_radius` must be below `radius`.": o.radius and (o.inner_radius or 0) >= o.radius,
        f"A `radius` must be from {SHORTEST:g} to {LONGEST:g}.": not all(map(_is_length, radii)),
    }
    needs = {"radius": sign not in ("spherical", "custom"), "inner_radius": sign in ("shell", "redescending")}
    for name, needed in needs.items():
        given = getattr(o, name) is not None
        rules[f"The {sign} sign needs `{name}`, chosen without looking at the data."] = needed and not given
        rules[f"The {sign} sign takes no `{name}`. Drop it, or choose another `sign`."] = given and not needed
    return rules


def _is_length(value: Any) -> bool:
    return isinstance(value, float) and SHORTEST <= value <= LONGEST


def _try_out(sign: CustomSign) -> None:
    """Try a user's xi on made-up distances. This catches slips; it cannot prove that xi is elementwise."""
    if not _is_length(sign.bound):
        raise OptionError(f"A sign's bound must be a number from {SHORTEST:g} to {LONGEST:g}.")
    r = np.geomspace(1e-6, 1e6, 49)
    with np.errstate(all="ignore"):
        apart = np.concatenate([sign.length(np.array([one])) for one in r])
        together = [np.roll(sign.length(np.roll(r, shift)), -shift) for shift in range(len(r))]
    if not np.allclose(together, apart, atol=1e-12):
        raise OptionError("xi must be elementwise: each length must follow from its own distance alone.")


def refuse(problems: list[str]) -> None:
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
    before = WORDING.set(lambda text: reword(text, spell))
    try:
        yield
    except DPPCAError as error:
        error.args = (reword(str(error), spell),)
        raise
    finally:
        WORDING.reset(before)
