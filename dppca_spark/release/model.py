"""A release as data: its keys, the checks that it passes when it is written and loaded, and its JSON.

A release of 4,096 columns holds over 20 million numbers, which as Python floats would take gigabytes. So large
arrays are checked, written and parsed a row at a time, and pydantic sees only the rest.
"""

import io
import json
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self, get_type_hints

import numpy as np
from pydantic import ConfigDict, PlainValidator, TypeAdapter, ValidationError, with_config
from pydantic_core import to_json
from typing_extensions import TypedDict

from dppca_spark.errors import Finding, InputError
from dppca_spark.methods import margins
from dppca_spark.methods.moments import Moments
from dppca_spark.release import cost, records
from dppca_spark.release.upgrade import FORMAT_VERSION, upgrade
from dppca_spark.tables.layout import Layout

_AT_ONCE = 2**14  # So many Python floats take half a megabyte.
_LARGE = ("matrix", "directions", "moments")
_MALFORMED = (TypeError, ValueError, LookupError, AttributeError, ArithmeticError, RecursionError)
# A string, which may hold anything and is passed over, or a list of some hundreds of numbers or more.
_STRING_OR_LONG_LIST = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|(\[[-+.,\seE0-9]{10000,}+\])', re.DOTALL)


def _numbers(value: Any) -> np.ndarray:
    array = np.asarray(value)
    if array.dtype.kind not in "if" or not np.isfinite(array).all():
        raise ValueError("not finite numbers")
    return array.astype(float, copy=False)


Numbers = Annotated[np.ndarray, PlainValidator(_numbers)]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ReleaseData:
    """The keys of a release file as attributes. `records` has the keys of the dictionaries.

    `from_dict` is the way to make one, as it runs the checks. `dataclasses.replace` gives a changed copy.
    """

    format_version: int
    method: Literal["private", "kendall", "covariance"]
    estimator: Literal["classical", "kendall", "robust"] | None
    n: records.Count
    columns: list[str]
    k: int
    privacy: records.PrivacyRecord | None
    warnings: list[str]
    provenance: records.ProvenanceRecord
    directions: Numbers
    eigenvalues: Numbers
    variance_shares: Numbers | None
    angle_errors: Numbers | None
    center: Numbers | None
    scale: Numbers | None
    sign: records.SignRecord | None
    pairs: records.PairsRecord | None
    scree: records.ScreeRecord | None
    histogram: records.HistogramRecord | None
    alignment: records.AlignmentRecord | None
    on_invalid: Literal["error", "skip", "fill"]
    array_lengths: dict[str, int]
    array_names: dict[str, list[str]] | None
    categories: dict[str, list[str]] | None
    found_labels: list[str]
    missing_values: list[float] | dict[str, list[float]] | None
    types: dict[str, str]
    ignored_columns: list[str]
    column_choice: records.ChoiceRecord | None
    long_form: records.LongFormRecord | None
    diagnostics: records.DiagnosticsRecord
    matrix: Numbers
    moments: dict[str, Any] | None
    margins: dict[str, Any] | None

    @classmethod
    def from_dict(cls, content: Any, origin: str = "The release") -> Self:
        """The release that `to_dict` gave as `content`. If that is damaged, an `InputError` calls it `origin`.

        >>> dp.Release.from_dict(release.to_dict()).columns
        ['a', 'b', 'c']
        """
        version = content.get("format_version") if isinstance(content, dict) else None
        if type(version) is not int or version < 1:
            raise _damaged(origin, "it has no format_version")
        if version > FORMAT_VERSION:
            raise InputError(f"{origin} has the newer format {version}. Upgrade dppca-spark to read it.")
        try:
            held = {key: one if key in _LARGE else plain(one) for key, one in upgrade(content).items()}
            typed = _FILE.validate_python(held)
            release = cls(**{key: typed[key] for key in _KEYS})
            misfits = [f'"{key}"' for key, fits in _consistent(release).items() if not fits]
        except ValidationError as error:
            misfits = [f'"{error.errors()[0]["loc"][0]}"']
        except (*_MALFORMED, InputError):
            misfits = ["a key"]
        if misfits:
            raise _damaged(origin, f"{misfits[0]} is missing, malformed or at odds with the rest")
        if release.privacy and not cost.steps_fit(release.privacy):
            raise _damaged(origin, "its steps have too little noise for the epsilon and delta that it states")
        return release

    @classmethod
    def from_json(cls, text: str | bytes, origin: str = "The release") -> Self:
        """The release that `to_json` gave as `text`. If that is damaged, an `InputError` calls it `origin`.

        >>> dp.Release.from_json(release.to_json()).k
        2
        """
        try:
            content = _parsed(text.encode() if isinstance(text, str) else text)
        except _MALFORMED:
            content = None  # The error would hold the text, and a wrong path may lead to a table.
        if content is None:
            raise _damaged(origin, "it is not whole JSON")
        return cls.from_dict(content, origin)

    @classmethod
    def of(cls, release: "ReleaseData") -> Self:
        """The same release as this class. The two share their arrays.

        >>> dp.Release.of(release).k
        2
        """
        return cls(**vars(release))

    def to_dict(self) -> dict[str, Any]:
        """A copy of the release file's content, with lists in place of arrays.

        >>> release.to_dict()["columns"]
        ['a', 'b', 'c']
        """
        return plain(vars(self))

    def pieces(self) -> Iterator[bytes]:
        """The release file in small pieces, with a key to a line. Floats read back exactly.

        >>> b"".join(release.pieces()) == release.to_bytes()
        True
        """
        yield from _encoded(vars(self), "\n  ")
        yield b"\n"

    def to_bytes(self) -> bytes:
        """The release file. Joining its pieces would hold it twice.

        >>> release.to_bytes()[:1]
        b'{'
        """
        file = io.BytesIO()
        file.writelines(self.pieces())
        return file.getvalue()

    def to_json(self) -> str:
        """The release file's text.

        >>> '"method": "private"' in release.to_json()
        True
        """
        return self.to_bytes().decode()

    def layout(self, on_invalid: str | None = None) -> Layout:
        """How the fit read its table, which scoring repeats.

        >>> release.layout().columns
        ['a', 'b', 'c']
        """
        return Layout.from_facts(self.columns, vars(self), on_invalid or self.on_invalid)

    @property
    def neighbors(self) -> str | None:
        """What a private release hides: "replace" for a row's values, "add-remove" for its presence too.

        >>> release.neighbors
        'add-remove'
        """
        return self.privacy["neighbors"] if self.privacy else None

    @property
    def noise(self) -> np.ndarray | None:
        """The standard deviation of the noise on each eigenvalue, if the release is private."""
        return None if self.diagnostics["noise"] is None else np.array(self.diagnostics["noise"])

    @property
    def noise_floor(self) -> float | None:
        """The least gap below eigenvalue k that stands out from the noise. For even noise it is Wigner's edge.

        >>> bool(release.eigenvalues[1] - release.eigenvalues[2] > release.noise_floor)
        True
        """
        if (noise := self.noise) is None:
            return None
        met = np.minimum(noise, noise[self.k - 1 :].max())
        return float(np.sqrt(2 * noise[self.k - 1]) * np.sqrt(met.sum()))

    @property
    def sigma(self) -> float | None:
        """The noise on the matrix's diagonal, if the release is private. Where that is uneven, its most."""
        return None if self.noise is None else float(self.noise.max())

    @property
    def codes(self) -> list[str]:
        """A stable code for each warning. Let programs decide by these, as the wording may change.

        >>> dp.fit(table, epsilon=50, standardize=True).codes.count("weak_budget")
        1
        """
        return list(self.diagnostics["codes"])

    @property
    def coded_warnings(self) -> list[Finding]:
        """Each warning with its code, and the columns that it is limited to."""
        stored = zip(self.codes, self.warnings, self.diagnostics["warning_columns"], strict=True)
        return [Finding(code, text, tuple(columns)) for code, text, columns in stored]

    def caveat(self) -> str | None:
        """A sentence that all which is made from a void or an exact release must carry. None for any other.

        >>> dp.fit(table, method="covariance").caveat()
        'NOT PRIVATE: ...'
        """
        if self.privacy is None:
            return "NOT PRIVATE: this comes from an exact release, and is as sensitive as the table."
        void = "NOT PRIVATE: the release's guarantee is void, as an earlier step of its pipeline learned from the rows."
        return void if self.void else None

    def to_moments(self) -> Moments | None:
        """The means and the covariance with their errors. g-DPPCA and `robust` have none.

        >>> release.to_moments().means.shape
        (3,)
        """
        return None if self.moments is None else Moments.from_dict(self.moments, self.columns)

    @property
    def void(self) -> bool:
        """Whether the guarantee is void. Earlier versions marked a fit so, where this one refuses it."""
        return "upstream_step" in self.codes


# The same keys for pydantic. A dictionary may hold more keys than its type lists, as a later version may add some.
_STRICT = ConfigDict(strict=True, extra="allow", allow_inf_nan=False, hide_input_in_errors=True)
_KEYS = get_type_hints(ReleaseData, include_extras=True)
_FILE = TypeAdapter[Any](with_config(_STRICT)(TypedDict("File", _KEYS)))  # type: ignore[operator]


def plain(value: Any) -> Any:
    """A deep copy in JSON's own types."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value


def _encoded(value: Any, gap: str = " ") -> Iterator[bytes]:
    """The JSON of a value, in small pieces."""
    if isinstance(value, dict) and value:
        for place, (key, item) in enumerate(value.items()):
            yield f"{',' if place else '{'}{gap}{json.dumps(key)}: ".encode()
            yield from _encoded(item)
        yield f"{gap[0]}}}".encode()
    elif isinstance(value, np.ndarray) and value.size > _AT_ONCE:
        rows = _AT_ONCE * len(value) // value.size + 1
        for start in range(0, len(value), rows):
            numbers = to_json(value[start : start + rows].tolist())  # Far faster than json, and as exact.
            yield (b"," if start else b"[") + numbers[1:-1]
        yield b"]"
    else:
        yield json.dumps(plain(value), allow_nan=False).encode()


def _parsed(text: bytes) -> Any:
    """JSON's value, with a numpy array for each long list of numbers.

    Each such list is parsed alone, and leaves a NaN in the text, for which the parser then asks us. Strict JSON has no
    NaN of its own, so one that does asks once too often, and fails.
    """
    arrays: deque[np.ndarray] = deque()

    def set_aside(match: re.Match[bytes]) -> bytes:
        if match.lastindex is None:
            return match[0]
        arrays.append(np.array(json.loads(match[0])))
        return b"NaN"

    return json.loads(_STRING_OR_LONG_LIST.sub(set_aside, text), parse_constant=lambda _: arrays.popleft())


def _damaged(origin: str, cause: str) -> InputError:
    return InputError(f"{origin} is damaged or is not a release: {cause}. Check the path, or restore a copy.")


def _consistent(release: ReleaseData) -> dict[str, Any]:
    """For each key, what its type cannot say: whether its value fits the rest. Building its parts checks those."""
    width, k, privacy, diagnostics = len(release.columns), release.k, release.privacy, release.diagnostics
    merged = any(record["role"] == "part" for record in release.provenance["earlier"])
    private = (release.method == "private", release.estimator, diagnostics["noise"], privacy)
    choice, scree = release.column_choice, release.scree
    places = set(choice["places"]) if choice else set()

    def fits(values: Any, *shape: int, least: float = -np.inf) -> bool:
        return values is None or (np.shape(values) == shape and np.min(values) >= least)

    by_column = (diagnostics.get(key) for key in ("noise", "column_noise", "scale_errors"))
    return {
        "columns": len(set(release.columns)) == width and release.layout(),
        "directions": 1 <= k <= width and fits(release.directions, width, k),
        "matrix": fits(release.matrix, width, width) and fits(release.eigenvalues, width),
        "center": fits(release.center, width) and (release.center is not None or not release.moments),
        "scale": fits(release.scale, width, least=0),
        "variance_shares": fits(release.variance_shares, width, least=0),
        "angle_errors": fits(release.angle_errors, k, least=0),
        "privacy": all(private) == any(private) and merged == ("parts" in (privacy or {})),
        "provenance": release.provenance["id"] or not privacy,
        "warnings": len(release.warnings) == len(release.codes) == len(diagnostics["warning_columns"]),
        "diagnostics": diagnostics["measured_shares"] <= width and all(fits(one, width) for one in by_column),
        "unshared_pairs": max(diagnostics.get("unshared_pairs", []), default=0) < width**2,
        "sign": release.sign or "kendall" not in (release.method, release.estimator),
        "pairs": not release.pairs or release.pairs["design"] == "all" or "group_size" in release.pairs,
        "scree": not scree or fits(scree["variances"], k),
        "histogram": not release.histogram or (k >= 2 and _is_a_grid(release.histogram)),
        "moments": release.to_moments() or release.estimator != "classical",
        "margins": margins.from_dict(release.margins).keys() <= set(release.columns),
        "column_choice": not choice or (len(places) == width and max(places) < choice["width"]),
        "long_form": release.long_form or not choice or choice["sources"],
    }


def _is_a_grid(histogram: records.HistogramRecord) -> bool:
    x, y, groups = np.diff(histogram["x_edges"]), np.diff(histogram["y_edges"]), histogram.get("groups", {})
    shapes = {np.shape(counts) for counts in (histogram["counts"], *groups.values())}
    return shapes == {(len(x), len(y))} and min(*x, *y) > 0
