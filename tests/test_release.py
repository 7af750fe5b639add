"""The release as a file and as a value: old formats, damage, saving, another k and another scaling."""

import copy
import json
import tracemalloc
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import dppca_spark as dp
from tests.support import sine

SAMPLES = Path(__file__).parent / "samples"
OLD = sorted(path.stem for path in [*SAMPLES.glob("release-v[123]*.json"), *SAMPLES.glob("old-*.json")])
BUDGET = {"epsilon": 2, "delta": 1e-6}
ABSENT = object()


def table(seed, n=20_000):
    """With seed 0, the table that version 0.2 fitted for the samples called old-*.json."""
    random = np.random.default_rng(seed)
    shared = random.normal(size=n)
    a, b = 50 + 6 * shared + random.normal(0, 2, n), -3 + 3 * shared + random.normal(0, 2, n)
    return pd.DataFrame({"a": a, "b": b, "c": random.normal(7, 1, n)})


def stored(name):
    return json.loads((SAMPLES / f"{name}.json").read_text())


def sample(name):
    return dp.Release.load(SAMPLES / f"{name}.json")


def holds(new, old):
    """Whether all that `old` says stands in `new`. The warnings' topics follow from their codes."""
    if isinstance(old, dict):
        return all(holds(new[key], value) for key, value in old.items() if key != "topics")
    return new == old


@pytest.fixture(scope="module")
def release():
    return dp.fit(table(0), histogram=True, **BUDGET)


@pytest.mark.parametrize("name", OLD)
def test_an_old_release_opens_with_all_that_it_held_and_is_saved_in_the_newest_format(name):
    old, release = stored(name), sample(name)
    new = json.loads(release.to_json())
    assert new["format_version"] == 4 and dp.Release.from_dict(new).to_json() == release.to_json()
    assert holds(new, {key: value for key, value in old.items() if key not in ("format_version", "moments")})
    rows = np.random.default_rng(0).normal(size=(5, len(old["columns"])))
    if not old.get("categories"):
        expected = (rows - old["center"]) / np.array(old["scale"] or 1.0) @ old["directions"]
        assert np.allclose(release.transform(rows), expected)
    assert np.array_equal(release.with_k(len(old["columns"])).directions[:, : old["k"]], old["directions"])
    assert str(release)


def test_the_sample_of_the_newest_format_is_saved_as_it_was():
    assert sample("release-v4").to_json() == (SAMPLES / "release-v4.json").read_text()


@pytest.mark.parametrize("name", ["classical", "standardized", "merged", "exact"])
def test_an_old_covariance_still_gives_the_tables_regression(name):
    rows = table(0)
    slopes = np.linalg.lstsq(rows[["b", "c"]].assign(one=1.0), rows.a, rcond=None)[0][:2]
    assert np.allclose(sample(f"old-{name}").regress("a").coefficients, slopes, atol=0.1)


@pytest.mark.parametrize("name", ["classical", "standardized", "merged", "robust", "kendall"])
def test_an_old_release_starts_a_new_one_and_merges_with_it(name):
    old, rows = sample(f"old-{name}"), table(2)
    new = dp.fit(rows, start_from=old, **BUDGET)
    merged = dp.merge([old, new])
    truth = np.linalg.eigh(rows.corr() if name == "standardized" else rows.cov())[1][:, -1:]
    for one in (new, merged):
        assert one.estimator == old.estimator and "stale_start" not in one.codes
        assert sine(one.directions[:, :1], truth) < 0.05 and np.allclose(one.center, rows.mean(), atol=0.4)
    assert merged.n == old.n + new.n


def test_the_first_versions_warnings_get_their_codes():
    warnings = {
        "small_gap": "The gap below eigenvalue 2 (0.1) is within the noise (0.2), so direction 2 may be mixed.",
        "left_out": 'Left out (scale 0): "An epsilon of". No spread stood out from the noise, as in a column',
        "stale_start": "From the merged parts: Many rows lie beyond the radius of --start-from and were clipped",
        "other": "Something else.",
    }
    for name in ("release-v1", "release-v2"):
        release = dp.Release.from_dict(stored(name) | {"warnings": list(warnings.values())})
        assert dict(zip(release.codes, release.warnings, strict=True)) == warnings


def paths(value, path=()):
    """The way to every key, and to the last item of every list."""
    inner = list(value) if isinstance(value, dict) else [-1] if isinstance(value, list) and value else []
    for key in inner:
        yield (*path, key)
        yield from paths(value[key], (*path, key))


def damaged(content, path, damage):
    holder = content = copy.deepcopy(content)
    for key in path[:-1]:
        holder = holder[key]
    if damage is ABSENT:
        del holder[path[-1]]
    else:
        holder[path[-1]] = damage
    return content


@pytest.mark.parametrize("name", ["release-v1", "release-v3", "release-v3-wide", "old-robust", "release-v4"])
def test_a_damaged_release_is_refused_on_loading_or_works(name):
    content, refused = stored(name), 0
    rows = pd.DataFrame({name: [1.0] for name in content["columns"]}).assign(v=[[1.0, 2.0]], region="north")
    for path in paths(content):
        for damage in (None, "text", [], ABSENT):
            try:
                release = dp.Release.from_dict(damaged(content, path, damage))
            except dp.InputError:
                refused += 1
                continue
            print(path, damage)
            release.summary(verbose=True)
            for use in (lambda: dp.merge([release]), lambda: release.transform(rows)):
                with suppress(dp.DPPCAError):
                    use()
    assert refused > 100


@pytest.mark.parametrize(
    ("name", "path", "damage"),
    [
        ("release-v2", ("moments", "sums", 0), None),
        ("release-v2", ("moments", "sums", 0), 10**400),
        ("release-v2", ("privacy", "neighbors"), ABSENT),
        ("release-v2", ("provenance",), None),
        ("release-v2", ("scale",), ABSENT),
        ("release-v4", ("moments", "count"), np.nan),
        ("release-v4", ("matrix", 0, 0), "1"),
        ("release-v4", ("privacy",), None),
        ("release-v4", ("privacy", "epsilon"), 0.5),
        ("release-v4", ("privacy", "delta"), 1e-12),
        ("release-v4", ("privacy", "epsilon_with_earlier"), 0.5),
        ("release-v4", ("privacy", "steps", -1, "sigma"), 0.5),
        ("release-v1", ("privacy", "steps", -1, "sigma"), 0.5),
    ],
)
def test_damage_that_would_change_the_meaning_or_the_promise_is_refused(name, path, damage):
    with pytest.raises(dp.InputError, match="damaged"):
        dp.Release.from_dict(damaged(stored(name), path, damage))


@pytest.mark.parametrize(
    "text", ["", "secret,cell\n1,2", '{"format_version": NaN}', '{"format_version": 5}', "[" * 9**6]
)
def test_a_file_that_is_no_release_of_this_version_is_refused_without_its_text(text):
    with pytest.raises(dp.InputError) as refusal:
        dp.Release.from_json(text)
    assert "secret" not in str(refusal.value) and refusal.value.__context__ is None


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_wide_release_opens_exactly_however_an_editor_saved_it(tmp_path, encoding):
    title = f'"[{"1, " * 5000}1]\\'
    release = dp.fit(np.random.default_rng(0).normal(size=(50, 200)), method="covariance", title=title)
    for text in (release.to_json(), json.dumps(release.to_dict(), indent=1).replace("\n", "\r\n")):
        (tmp_path / "r.json").write_bytes(text.encode(encoding))
        loaded = dp.Release.load(tmp_path / "r.json")
        assert np.array_equal(loaded.matrix, release.matrix) and loaded.provenance == release.provenance


def test_loading_takes_little_more_room_than_the_file(tmp_path):
    """As Python floats, the numbers alone would take 1.5 times the file, and its text as much again."""
    dp.fit(np.random.default_rng(0).normal(size=(50, 600)), method="covariance").save(tmp_path / "r.json")
    tracemalloc.start()
    try:
        dp.Release.load(tmp_path / "r.json")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2.6 * (tmp_path / "r.json").stat().st_size


def test_saving_replaces_a_file_only_when_asked_and_never_its_table_or_a_ledgers(release, tmp_path):
    (tmp_path / "table.csv").write_text("a\n1\n")
    ledger = dp.Ledger.init(tmp_path / "book.json", 9, 1e-6)
    table(1, 4000).to_csv(tmp_path / "own.csv", index=False)
    own = dp.fit(tmp_path / "own.csv", ledger=ledger.path, release_id="paid", **BUDGET)
    with pytest.raises(dp.InputError):
        own.save(tmp_path / "own.csv", overwrite=True)
    kept = {path: path.read_bytes() for path in tmp_path.rglob("*.json")}
    with pytest.raises(dp.InputError):
        release.save(tmp_path / "table.csv")
    for path in kept:
        with pytest.raises(dp.InputError):
            release.save(path, overwrite=True)
    assert len(kept) == 2 and all(path.read_bytes() == content for path, content in kept.items())
    assert (tmp_path / "table.csv").read_text() == "a\n1\n"
    release.save(tmp_path / "table.csv", overwrite=True)
    assert dp.Release.load(tmp_path / "table.csv").to_dict() == release.to_dict()


@pytest.mark.parametrize("estimator", ["classical", "robust", "kendall"])
def test_another_k_gives_the_eigenvectors_of_the_releases_own_matrix(estimator):
    release = dp.fit(table(0), k=1, estimator=estimator, **BUDGET)
    more = dp.Release.from_json(release.with_k(3).to_json())
    assert np.allclose(release.matrix @ more.directions, more.directions * release.eigenvalues)
    assert (more.privacy, more.provenance) == (release.privacy, release.provenance)
    assert more.angle_errors[0] == release.angle_errors[0] and (more.angle_errors > 0).all()


def test_a_share_for_k_gives_the_fewest_directions_that_explain_it(release):
    explained = np.cumsum(np.linalg.eigvalsh(table(0).cov())[::-1]) / table(0).var().sum()
    assert [release.with_k(float(share)).k for share in explained - 0.005] == [1, 2, 3]
    assert len(release.with_k(3).scree["variances"]) == 3 and release.with_k(1).histogram is None
    for k in (0, 4, 1.5, "two", True, None):
        with pytest.raises(dp.OptionError):
            release.with_k(k)


@pytest.mark.parametrize("name", [None, "old-classical", "old-standardized", "old-exact"])
def test_one_fit_gives_the_pca_of_the_covariance_and_of_the_correlations(release, name):
    release, rows = sample(name) if name else release, table(0)
    standardized = dp.Release.from_json(release.with_standardize().to_json())
    raw = standardized.with_standardize(False)
    assert np.allclose(standardized.matrix, rows.corr(), atol=0.03)
    assert np.allclose(standardized.scale, rows.std(), rtol=0.05) and standardized.histogram is None
    assert raw.scale is None and np.allclose(raw.matrix, rows.cov(), rtol=0.05, atol=0.15)
    assert raw.privacy == standardized.privacy == release.privacy


def test_standardizing_afterwards_clears_the_warning_of_a_column_in_large_units():
    release = dp.fit(table(0) * [1, 1, 1000], **BUDGET)
    assert [one.columns[0] for one in release.coded_warnings if one.code == "one_column"] == ["c"]
    assert release.with_standardize().codes == []
    with pytest.raises(dp.OptionError):
        sample("old-kendall").with_standardize()


def test_signs_and_the_histogram_follow_an_earlier_release(release):
    rows = table(1).assign(c=lambda rows: rows.c + 6 * (rows.a > 58), plan=lambda rows: rows.a > 50)
    options = {"histogram": True, "bins": 8, "group_by": "plan", "groups": [True], **BUDGET}
    plain = dp.fit(rows, **options)
    flipped = dp.Release.from_dict(plain.to_dict() | {"directions": plain.directions * [-1, 1]})
    aligned = dp.fit(rows[["plan", "c", "a", "b"]], align_to=flipped, **options)
    assert np.allclose(aligned.loadings.loc[["a", "b", "c"]], flipped.directions, atol=0.05)
    assert not aligned.alignment["beyond_noise"]
    group = next(iter(aligned.histogram["groups"]))
    drawn, scores = aligned.sample_scores(9000, group, seed=1), aligned.transform(rows[rows.plan])
    assert np.allclose(drawn.mean(axis=0), scores[["pc1", "pc2"]].mean(), atol=0.7)


def test_a_turn_of_the_directions_is_measured_and_told_from_chance(release):
    line = np.outer(np.arange(5.0), [1, 0])
    first = dp.fit(line, k=1, method="kendall")
    turned = dp.fit(np.outer(np.arange(5.0), [3**0.5, 1]), k=1, method="kendall", align_to=first)
    assert turned.alignment["degrees"] == pytest.approx(30)
    moved = [
        dp.fit(table(seed) * [1, stretch, 1], k=1, align_to=release, **BUDGET)
        for seed, stretch in enumerate([1, 1, 1, 1.3])
    ]
    assert [one.alignment["beyond_noise"] for one in moved] == [False, False, False, True]


@pytest.mark.parametrize(
    ("earlier", "options"),
    [
        ("old-void", {"role": "start_from"}),
        ("old-void", {"role": "align_to"}),
        ("old-exact", {"role": "align_to"}),
        ("old-kendall", {"role": "start_from", "estimator": "classical"}),
        ("old-classical", {"role": "start_from", "estimator": "kendall", "standardize": True}),
        ("release-v3-wide", {"role": "align_to"}),
    ],
)
def test_an_earlier_release_that_cannot_serve_is_refused_before_the_charge(tmp_path, earlier, options):
    ledger, options = dp.Ledger.init(tmp_path / "book.json", 9, 1e-6), dict(options)
    with pytest.raises(dp.OptionError):
        dp.fit(table(0), ledger=ledger.path, **{options.pop("role"): sample(earlier)}, **options, **BUDGET)
    assert ledger.summary()["spent_epsilon"] == 0


@pytest.mark.parametrize("estimator", ["classical", "robust", "kendall"])
@pytest.mark.parametrize("standardize", [False, True])
def test_a_series_goes_on_when_the_table_gains_and_loses_a_column(estimator, standardize):
    options = {"k": 1, "estimator": estimator, "center": True, **BUDGET}
    start = dp.fit(table(0), standardize=standardize, **options)
    after = table(1).assign(new=lambda rows: 1e6 + (rows.a + 4 * rows.c) * (1000 if standardize else 1))
    after = after[["new", "b", "a"]]
    release = dp.fit(after, start_from=start, align_to=start, **options)
    assert release.columns == ["new", "b", "a"] and "stale_start" not in release.codes
    assert np.allclose((release.center - after.mean()) / after.std(), 0, atol=0.15)
    expected = np.linalg.eigh(after.corr() if standardize else after.cov())[1][:, -1:]
    assert sine(release.directions, expected) < 0.12 and release.loadings.pc1.a * start.loadings.pc1.a > 0
