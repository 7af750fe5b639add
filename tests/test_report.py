"""The summary, the plots and the page: each says what the release holds, and users' text stays text."""

import html
import re
import shutil
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

import dppca_spark as dp
from dppca_spark.report.page import render
from tests.support import needed, spiked

SAMPLES = Path(__file__).parent / "samples"
HOSTILE = "<script>alert(1)</script> $\\x$ {{7*7}} \x1b[2J"
ROWS = 30_000


def table():
    rows = pd.DataFrame(spiked(ROWS, 4), columns=["age", "dose", "cost", "stay"])
    return rows.assign(
        patient=np.arange(ROWS) // 3, month=np.arange(ROWS) % 3, ward=["north", "south"] * (ROWS // 2)
    )


@cache
def fitted(case):
    rows = table().drop(columns=["patient", "month"])
    if case == "hostile":
        rows = rows.rename(columns={"age": HOSTILE}).assign(ward=[f"_{HOSTILE}", "b"] * (ROWS // 2))
        rows = rows.assign(**{f"{HOSTILE}!": "text", "label": rows.ward})
        groups = {"histogram": True, "group_by": "ward", "groups": [f"_{HOSTILE}", "b"]}
        return dp.fit(rows, epsilon=2, title=HOSTILE, categories=["label"], **groups)
    options = {
        "classical": {"epsilon": 1},
        "kendall": {"epsilon": 1, "estimator": "kendall", "k": 1, "pairs": "groups"},
        "robust": {"epsilon": 1, "estimator": "robust", "k": 4, "public_steps": True},
        "exact": {"method": "covariance", "histogram": True},
    }
    return (
        dp.fit(rows, **options[case])
        if case in options
        else dp.Release.load(SAMPLES / f"release-{case}.json")
    )


def text_of(page):
    return " ".join(html.unescape(re.sub(r"<style.*?</style>|<[^>]*>", " ", page, flags=re.DOTALL)).split())


@pytest.mark.parametrize(
    "case", ["classical", "kendall", "robust", "exact", "v1", "v2", "v3", "v3-rows", "v3-wide"]
)
def test_the_summary_and_the_page_show_the_loadings_the_warnings_and_whether_it_is_private(case):
    release = fitted(case)
    for text in (release.summary(verbose=True), text_of(render(release))):
        assert f"{release.directions[:, 0].max():.3f}" in text and all(
            one in text for one in release.warnings
        )
        assert ("NOT PRIVATE" in text) == (case == "exact")
        assert ("g-DPPCA" in text) == (release.estimator == "kendall")
        assert ("declared" in text) == (case == "robust")


def test_a_void_release_has_no_promise_and_nothing_to_sign():
    release = fitted("classical")
    marks = {"codes": ["upstream_step"], "warning_columns": [[]]}
    void = replace(release, warnings=["void"], diagnostics=release.diagnostics | marks)
    for text in (void.summary(), text_of(render(void))):
        assert "NOT PRIVATE" in text and "Differentially private" not in text and "Signature" not in text


def test_the_page_states_the_best_guess_and_has_a_picture_for_each_column_and_two_signatures():
    release = fitted("classical")
    page = render(release)
    stated = float(re.search(r"at most <strong>([\d.]+)%", page)[1])
    assert 0 <= stated - 100 * norm.cdf(release.privacy["mu"] / 2) < 0.1
    assert page.count('aria-label="histogram"') == 4 and page.count("Signature") == 2
    assert 'categories=["ward"]' in release.summary()


def test_the_readings_follow_from_the_angle_errors_alone():
    release = replace(fitted("robust"), angle_errors=np.array([4.9, 5.0, 19.9, 20.0]))
    (line,) = (line for line in release.summary().splitlines() if line.startswith("reading"))
    assert line.split()[1:] == ["firm", "approximate", "approximate", "unreliable"]


def test_directions_that_are_mixed_in_a_firm_plane_are_named_without_a_warning():
    rows = np.random.default_rng(0).normal(size=(50_000, 4))
    rows = np.linalg.qr(rows - rows.mean(axis=0))[0] * [3, 3, 1, 1]
    release = dp.fit(rows, epsilon=1)
    assert release.angle_errors.min() > 5 and "plane" in release.summary() and not release.warnings
    assert "plane" not in fitted("classical").summary()


def test_a_merged_page_counts_the_people_of_each_part_and_states_each_kind_of_persons_cost(tmp_path):
    table().to_parquet(tmp_path / "visits.parquet")
    ledger = dp.Ledger.init(
        tmp_path / "l.json", 2, 1e-6, "patient", partition_by="month", unit_spans_partitions=False
    )
    options = {"epsilon": 1, "ledger": ledger.path, "privacy_unit": "patient"}
    start = dp.fit(tmp_path / "visits.parquet", **options)
    months = [
        dp.fit(tmp_path / "visits.parquet", partition=key, start_from=start, **options) for key in range(3)
    ]
    text = text_of(render(dp.merge(months)))
    assert text.count("visits.parquet") >= 3 and all(f"month {key}" in text for key in range(3))
    assert "10,000 people each" in text and "30,0" not in text and "29,9" not in text
    # Two releases, five (the whole table's counts four times) and four, each of epsilon 1.
    assert "1.455" in months[0].summary() and "2.4" in months[0].summary() and "2.123" in text


@pytest.mark.parametrize("kind", ["loadings", "scree", "histogram", "biplot"])
def test_a_plot_is_drawn_in_its_own_figure_or_in_given_axes(kind, tmp_path):
    from matplotlib.figure import Figure

    release, figure = fitted("hostile"), Figure()
    assert release.plot(kind)._repr_png_().startswith(b"\x89PNG")
    assert release.plot(kind, ax=figure.add_subplot()) is figure and figure.axes[0].has_data()
    figure.savefig(tmp_path / "plot.png")


def test_the_bars_are_the_releases_numbers():
    release = fitted("classical")
    assert [bar.get_width() for bar in release.plot("loadings").axes[0].patches] == list(
        release.directions.T.flat
    )
    heights = [bar.get_height() for bar in release.plot("scree").axes[0].patches]
    assert heights == pytest.approx([60, 26.7, 6.7, 6.7], abs=2)


def test_a_plot_that_cannot_be_drawn_says_why(monkeypatch):
    for kind in ("histogram", "pie"):
        with pytest.raises(dp.OptionError, match="histogram"):
            fitted("classical").plot(kind)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(dp.DPPCAError, match="pip install"):
        fitted("classical").plot()


@pytest.mark.slow
def test_in_a_browser_users_text_stays_text_nothing_is_fetched_and_the_page_fits_a_phone(tmp_path):
    from playwright.sync_api import sync_playwright

    release, path, events = fitted("hostile"), tmp_path / "page.html", []
    assert release.summary(verbose=True).replace("\n", "").isprintable()
    path.write_text(render(release), encoding="utf-8")
    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    needed(program, "Chromium is not on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=program, args=["--disable-background-networking"]
        )
        page = browser.new_page(viewport={"width": 390, "height": 800})
        for event in ("request", "console", "pageerror", "dialog"):
            page.on(event, events.append)
        page.goto(path.as_uri())
        assert [getattr(event, "url", event) for event in events if "data:" not in str(event)] == [
            path.as_uri()
        ]
        assert (
            page.inner_text("h1") == HOSTILE.replace("\x1b", "\\x1b") and page.locator("script").count() == 0
        )
        assert page.locator("#loadings svg text", has_text="<script>").count() > 0
        assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_shares_are_not_said_to_be_the_whole_tables_where_items_were_found():
    random = np.random.default_rng(0)
    sales = pd.DataFrame({"who": np.arange(40_000) // 2, "item": random.choice(list("pqrs"), 40_000)})
    options = {"epsilon": 2, "privacy_unit": "who", "item_column": "item"}
    assert "not measured" in dp.fit(sales, **options).summary()
    assert "not measured" not in dp.fit(sales, items=list("pqrs"), **options).summary()
