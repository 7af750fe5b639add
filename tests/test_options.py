"""Defaults and refusals of the options, which every interface shares."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import dppca_spark as dp
from tests.support import spiked

TABLE = pd.DataFrame(spiked(6000, 3), columns=list("abc"))
PEOPLE = TABLE.assign(id=np.arange(6000) // 2)


def test_a_fit_with_only_epsilon_is_ordinary_pca_with_a_private_count():
    release = dp.fit(TABLE, epsilon=1)
    assert (release.estimator, release.neighbors, release.on_invalid) == ("classical", "add-remove", "fill")
    assert release.privacy["delta"] == 1e-9 and release.privacy["n_sigma"] > 0


@pytest.mark.parametrize(
    "option",
    [
        {"sign": "spherical"},
        {"sign": "winsor", "radius": 3},
        {"pairs": "groups"},
        {"group_size": 64},
        {"calibration": "paper"},
    ],
    ids=str,
)
def test_an_option_that_only_g_dppca_has_selects_it(option):
    assert dp.fit(TABLE[:2000], epsilon=1, **option).estimator == "kendall"


def test_where_only_the_mean_exists_it_must_be_asked_for():
    assert dp.fit(PEOPLE, epsilon=2, privacy_unit="id").privacy["per_unit"] == "rows"
    for only_mean in ({"estimator": "kendall"}, {"max_columns": 2}):
        with pytest.raises(dp.DPPCAError, match='per_unit="mean"'):
            dp.fit(PEOPLE, epsilon=2, privacy_unit="id", **only_mean)
        asked = dp.fit(PEOPLE, epsilon=2, privacy_unit="id", per_unit="mean", **only_mean)
        assert asked.privacy["per_unit"] == "mean"


def test_a_ledger_and_a_start_lend_their_terms(tmp_path):
    ledger = dp.Ledger.init(tmp_path / "book.json", 9, 1e-6, neighbors="replace").path
    common = {"epsilon": 2, "privacy_unit": "id", "ledger": ledger}
    first = dp.fit(PEOPLE, estimator="robust", per_unit="mean", **common)
    second = dp.fit(PEOPLE, start_from=first, **common)
    assert (second.estimator, second.neighbors) == ("robust", "replace")
    assert (second.privacy["per_unit"], second.privacy["delta"]) == ("mean", 1e-6)


def test_an_exact_method_refuses_a_gap_and_averages_each_person():
    with pytest.raises(dp.InputError, match='"a"'):
        dp.fit(TABLE.assign(a=TABLE.a.where(TABLE.a < 5)), method="covariance")
    release = dp.fit(PEOPLE, method="covariance", privacy_unit="id")
    assert np.allclose(release.matrix, PEOPLE.groupby("id").mean().cov())


def test_all_bad_options_are_in_one_message():
    with pytest.raises(dp.OptionError) as caught:
        dp.fit(TABLE, k=0, epsilon="one", standardise=True, sign="winsor", bins=9, release_id="a")
    named = ["`k`", "`epsilon`", '"standardize"', "`radius`", "`bins`", "`release_id`"]
    assert [name for name in named if name not in str(caught.value)] == []
    assert len(str(caught.value).splitlines()) == len(named)


@pytest.mark.parametrize(
    "options",
    [
        {"delta": 1},
        {"epsilon": float("nan")},
        {"k": True},
        {"k": 10**400},
        {"k": 0.9, "estimator": "robust"},
        {"standardize": "no"},
        {"columns": {"a", "b"}},
        {"columns": ["a", "a"]},
        {"columns": []},
        {"categories": {"a": []}},
        {"missing_values": ["none"]},
        {"scale": [1, 0, 1]},
        {"scale": [1, 1, 1], "standardize": True},
        {"shares": {"noise": 1}},
        {"shares": {"histogram": 1}},
        {"per_unit": "rows"},
        {"estimator": "classical", "sign": "winsor", "radius": 1},
        {"sign": "shell", "radius": 1, "inner_radius": 2},
        {"sign": dp.CustomSign(lambda r: r / r.max(), 1)},
        {"sign": dp.CustomSign(np.tanh, -1)},
        {"calibration": "paper", "epsilon": 1000},
        {"histogram": True, "group_by": "a"},
        {"item_column": "a"},
        {"items": ["a"]},
        {"method": "covariance"},
        {"method": "covariance", "epsilon": None, "categories": ["a"]},
        {"schema": "a INT"},
        {"delimiter": "ab"},
        {"encoding": "base64"},
        {"start_from": 3},
        {"ledger": "book.json", "release_id": ""},
        {"ledger": "book.json", "partition": [1]},
        {"sign": "winsor", "radius": 0},
        {"histogram": True, "group_by": "a", "groups": range(101)},
    ],
    ids=lambda options: "-".join(options),
)
def test_a_bad_option_is_refused_before_the_table_is_opened(options):
    with pytest.raises(dp.OptionError):
        dp.fit("no such file.csv", **{"epsilon": 1} | options)


@pytest.mark.parametrize("name", ["k", "title", "columns", "scale", "categories", "start_from", "method"])
def test_a_table_given_as_an_option_is_not_shown(name):
    with pytest.raises(dp.OptionError) as caught:
        dp.fit(TABLE, epsilon=1, **{name: np.array([["MARKER", "x"], ["y", "z"]])})
    assert "MARKER" not in str(caught.value)


def test_the_references_table_of_options_is_current():
    script = Path(__file__).parents[1] / "scripts" / "reference.py"
    assert subprocess.run([sys.executable, script, "--check"]).returncode == 0
