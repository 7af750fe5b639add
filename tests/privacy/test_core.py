"""No backend and no estimator, however wrong, gets more out of the core than the promise allows."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import dppca_spark as dp
from dppca_spark.backends.local import LocalBackend
from dppca_spark.core import noise, people, shuffle
from dppca_spark.core.accountant import Payment
from dppca_spark.core.batch import Batch, Vectors
from dppca_spark.core.fold import Packet, Shuffle
from dppca_spark.core.passes import Passes
from dppca_spark.core.people import People
from dppca_spark.core.promise import Promise
from dppca_spark.core.queries import Count, Histogram, Norms, OuterSum, PairSum, VectorSum, from_triangle
from dppca_spark.core.sums import Summation
from dppca_spark.core.table import PrivateTable
from dppca_spark.methods import fit as methods
from dppca_spark.options import Options
from dppca_spark.tables.layout import Selection
from dppca_spark.tables.opening import open_table

BY_PERSON = {"privacy_unit": "id", "epsilon": 1.0}


def visits(rows=12_000):
    return pd.DataFrame(np.random.default_rng(0).normal(size=(rows, 2)), columns=["a", "b"]).assign(
        id=np.arange(rows) % 3000
    )


def opened(table, **options):
    options = Options.of({"epsilon": 1.0, **options}).resolved()
    return open_table(table, options, Selection.of(options), "local")


def private(table, charge=lambda *_: Payment(), **options):
    return PrivateTable(*opened(table, **options), Promise(1.0, 1e-6, options.get("privacy_unit")), charge)


# Backends.


def twice_each(packets):
    return [packet for packet in packets for _ in range(2)]


FAULTS = {
    "skips the grouping": lambda task, packets, key: (
        item for one in packets for item in task(iter([one]), key)
    ),
    "hides that it does": lambda task, packets, key: (
        item for number, one in enumerate(packets) for item in task(iter([Packet(number, one.data)]), number)
    ),
    "repeats a packet": lambda task, packets, key: task(iter(twice_each(packets)), key),
    "loses a packet": lambda task, packets, key: task(iter(list(packets)[1:]), key),
    "runs a task twice": lambda task, packets, key: (
        item for held in [list(packets)] for _ in range(2) for item in task(iter(held), key)
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("options", [BY_PERSON, {"epsilon": 1.0, "pairs": "groups"}], ids=["people", "pairs"])
def test_a_backend_that_does_not_bring_each_bucket_together_once_gives_no_release(
    monkeypatch, fault, options
):
    fold = LocalBackend.fold

    def faulty(backend, scan, columns, shuffles=(), rate=1.0):
        wrong = [
            Shuffle(
                one.buckets,
                lambda packets, key, task=one.task: FAULTS[fault](task, packets, key),
                one.crossed,
            )
            for one in shuffles
        ]

        def in_pieces(batches, task):
            return scan((one[at : at + 999] for one in batches for at in range(0, len(one), 999)), task)

        return fold(backend, in_pieces, columns, wrong, rate)

    monkeypatch.setattr(shuffle, "_PACKET_BYTES", 1)
    monkeypatch.setattr(LocalBackend, "fold", faulty)
    with pytest.raises(dp.RunError, match="lost, repeated or split"):
        dp.fit(visits(), **options)


def test_a_backend_that_scans_rows_twice_gives_no_release(monkeypatch):
    fold = LocalBackend.fold
    monkeypatch.setattr(
        LocalBackend,
        "fold",
        lambda backend, scan, *rest: fold(
            backend, lambda batches, task: scan(iter(twice_each(batches)), task), *rest
        ),
    )
    with pytest.raises(dp.InputError, match="changed"):
        dp.fit(visits(), epsilon=1.0)


def test_a_table_that_is_not_read_by_person_cannot_promise_to_protect_people():
    with pytest.raises(dp.RunError):
        PrivateTable(*opened(visits()), Promise(1.0, 1e-6, unit="id"))


def test_one_person_of_any_size_is_streamed_and_stands_for_all_their_rows(monkeypatch):
    monkeypatch.setattr(people, "HELD_BYTES", 2**16)
    monkeypatch.setattr(shuffle, "_PACKET_BYTES", 1)
    table = pd.DataFrame({"a": np.arange(200_000.0), "id": np.minimum(np.arange(200_000), 5)})
    parts = Passes(*opened(table, privacy_unit="id")).fold(
        lambda found, _: ({"all": [some]} for some in found)
    )["all"]
    rows, sizes, counts = (np.concatenate([part[field] for part in parts]) for field in range(3))
    assert sorted(zip(counts, sizes, strict=True)) == [(1, 1)] * 5 + [(199_995, 4096)]
    assert len(set(rows[:, 0])) == len(rows) and rows.mean() == pytest.approx(100_000, rel=0.04)


@pytest.mark.parametrize("odd", [1e-50, 1e50, 0.1, 2.0**24 + 1])
def test_a_shuffle_changes_no_cell_by_a_bit(odd):
    table = pd.DataFrame({"a": [*range(99), odd], "id": range(100)})
    parts = Passes(*opened(table, privacy_unit="id")).fold(
        lambda found, _: ({"all": [some.rows]} for some in found)
    )
    assert sorted(np.concatenate(parts["all"])[:, 0]) == sorted(table["a"])


def test_people_whose_keys_share_a_word_stay_apart():
    keys = np.array([[7, 1], [7, 2], [7, 1], [7, 2], [7, 2]], np.uint64)
    (found,) = people.grouped([shuffle.Records(keys, keys[:, 1:])], 9, np.random.default_rng(0))
    assert found.sizes.tolist() == [2, 3] and found.rows[:, 0].tolist() == [1, 1, 2, 2, 2]


# Estimators.


def test_an_estimator_with_a_wrong_mu_changes_neither_the_noise_nor_the_promise(monkeypatch):
    monkeypatch.setattr(PrivateTable, "mu", property(lambda table: 10 * table._mu))
    privacy = dp.fit(visits(), epsilon=1.0, delta=1e-6).privacy
    spent = math.hypot(*(step["sensitivity"] / step["sigma"] for step in privacy["steps"]))
    assert privacy["epsilon"] == 1 and spent <= privacy["mu"] == pytest.approx(1 / 4.224679)


def test_a_release_whose_steps_pass_its_epsilon_is_neither_written_nor_loaded(monkeypatch):
    content = dp.fit(visits(), epsilon=1.0).to_dict()
    content["privacy"]["steps"][-1]["sigma"] /= 10
    with pytest.raises(dp.InputError):
        dp.Release.from_dict(content)
    monkeypatch.setattr(Promise, "mu", lambda promise, rows=0: 2.0)
    with pytest.raises(dp.DPPCAError):
        dp.fit(visits(), epsilon=1.0)


@pytest.mark.parametrize("share", [0, -1, 0.6, np.nan, np.inf])
def test_nothing_overspends(share):
    table = private(visits())
    table.count(0.5)
    with pytest.raises(dp.RunError):
        table.measure("more", Count(), share)


def test_a_secret_count_is_not_told_before_it_is_bought():
    table = private(visits())
    table.read_sample(100)
    for ask in (lambda: table.n, lambda: table.draw_sample(100)):
        with pytest.raises(dp.RunError):
            ask()


def test_no_noise_is_drawn_before_the_charge_and_no_charge_made_before_the_cells_are_checked(monkeypatch):
    events, draw = [], noise.draw
    monkeypatch.setattr(noise, "draw", lambda *given: events.append("noise") or draw(*given))
    charge = lambda promise, mu: events.append("charge") or Payment()  # noqa: E731
    with pytest.raises(dp.InputError):
        private(visits().assign(b=np.nan), charge, on_invalid="error").count(0.5)
    table = private(visits(), charge)
    table.count(0.5), table.count(0.5)
    assert events == ["charge", "noise", "noise"]


def test_paid_answers_are_given_again_without_new_noise(monkeypatch):
    kept, options = [], Options.of({"epsilon": 1.0}).resolved()
    first = methods.fit(private(visits(), lambda *_: Payment(keep=kept.append)), options, None)
    monkeypatch.setattr(noise, "draw", None)
    again = methods.fit(private(visits(9000), lambda *_: Payment(paid=kept[0])), options, None)
    assert np.array_equal(first.matrix, again.matrix)
    with pytest.raises(dp.RunError):
        private(visits(), lambda *_: Payment(paid=kept[0])).measure("other", Count(), 0.5)


@dataclass(frozen=True)
class Anything:
    """A row function that gives whatever the cells hold."""

    weight: float = 1.0
    bins: int = 3

    def __call__(self, batch):
        return Vectors(batch.cells[:, :-1], self.weight, batch.cells[:, -1])


class Spy(np.ndarray):
    pass


class OwnCount(Count):
    sensitivity = Count.sensitivity._replace(added=0.0)


@pytest.mark.parametrize(
    "query", [VectorSum(Anything()), VectorSum(print), OwnCount(), Count(on=b"table")], ids=repr
)
def test_no_code_of_an_estimators_sees_a_row(query):
    with pytest.raises(TypeError):
        private(visits()).measure("spy", query, 0.5)


def test_a_subclass_of_an_array_does_not_survive_the_copy(monkeypatch):
    table = private(visits()[:100])
    table.count(0.5)
    monkeypatch.setattr(Spy, "__array_ufunc__", lambda *_, **__: pytest.fail("It saw rows."), raising=False)
    table.measure("pairs", PairSum(np.zeros(3).view(Spy), np.full(3, 2.0).view(Spy), 0), 0.4)


# Queries.

HOSTILE = st.one_of(st.floats(), st.sampled_from([0.0, 5e-324, 1e-160, 0.5, 1.0, -1.0, 1e160]))


@st.composite
def any_query(draw):
    function, bound = Anything(draw(HOSTILE)), draw(HOSTILE)
    return draw(
        st.sampled_from(
            [
                Count(bound=bound),
                VectorSum(function, bound=bound),
                VectorSum(function, nonnegative=True, bound=bound),
                OuterSum(function, bound=bound),
                Histogram(AnyBins(), bound=bound),
                Histogram(Norms(function, np.array([-3.0, 0.0, 2.0]))),
            ]
        )
    )


class AnyBins:
    bins = 3

    def __call__(self, batch):
        return np.nan_to_num(batch.cells).clip(-2, 4).astype(int)


def sums_of(query, persons, factor=None):
    """Over these people, each of whom has `factor` times the rows that are held. Without it, each row is one."""
    summation, sizes = Summation([query], 3, wide=False), np.array([len(rows) for rows in persons])
    found = People(np.vstack(persons), *((sizes, sizes * factor) if factor else ()))
    (sums,) = summation.finished(summation.parts(found))
    return from_triangle(sums) if isinstance(query, OuterSum) else sums


@given(any_query(), st.sampled_from([None, 1, 1000]), st.data())
def test_with_any_parameters_and_cells_a_person_moves_a_sum_by_at_most_its_sensitivity(query, factor, data):
    rows = st.integers(1, 40) if factor else st.just(1)
    others, one, other = (data.draw(arrays(float, (data.draw(rows), 3), elements=HOSTILE)) for _ in range(3))
    base, first, second = (sums_of(query, [others, *more], factor) for more in ([], [one], [other]))
    assert np.linalg.norm(first - base) <= query.sensitivity.added * (1 + 1e-12)
    assert np.linalg.norm(first - second) <= query.sensitivity.replaced * (1 + 1e-12)
    assert np.array_equal(
        first - base, sums_of(query, [one], factor)
    )  # Nobody else's term has moved by a bit.


def test_sums_have_their_known_values_to_the_last_bit():
    """The values are those of version 0.2, whose sums were written in another way."""
    rows = np.random.default_rng(0).normal(size=(9000, 3)) / 2
    function, sizes = Anything(0.75), np.full(3000, 3)
    by_row, by_person = Batch(rows[:4000]), Batch(rows, None, sizes, sizes)
    assert VectorSum(function).total(by_row).tolist() == [-12132208869376, 12533107785728]
    assert OuterSum(function).total(by_row).tolist() == [
        589003918678726,
        -11280904107730,
        558404666209689,
        12059548253947,
        7114402701270,
        946413036485587,
    ]
    assert Histogram(AnyBins()).total(Batch(rows[:4000] * 4)).tolist() == [
        1136141255311360,
        475035681685504,
        293315751706624,
        1183609290489856,
        473356622102528,
        277871063990272,
        1140161601601536,
        482111878332416,
        302534499500032,
    ]
    assert OuterSum(function, bound=1.25).total(by_person).tolist() == [
        935868421344825,
        -10507199498326,
        900066625705356,
        18337323691962,
        -3945960231422,
        1516277746693003,
    ]


def test_an_invalid_cell_outside_the_sample_is_refused_before_the_charge():
    table = private(
        visits().assign(b=np.r_[np.nan, np.ones(11_999)]),
        lambda *_: pytest.fail("Charged."),
        on_invalid="error",
    )
    with pytest.raises(dp.InputError):
        table.read_sample(10)


def test_paid_answers_are_not_given_again_under_another_start(tmp_path, monkeypatch):
    ledger, start = tmp_path / "ledger.json", tmp_path / "latest.json"
    dp.Ledger.init(ledger, epsilon=1.0)
    options = {"epsilon": 1.0, "ledger": ledger, "release_id": "night", "start_from": start}
    dp.fit(visits(), epsilon=8.0).save(start)
    with monkeypatch.context() as patched, pytest.raises(dp.RunError, match="for free"):
        patched.setattr("dppca_spark.run.write_up", lambda *_: np.empty(2**60, np.uint8))
        dp.fit(visits(), **options)
    first = start.read_bytes()
    dp.fit(visits(), epsilon=0.5).save(start, overwrite=True)
    with pytest.raises(dp.RunError, match="earlier releases"):
        dp.fit(visits(), **options)
    start.write_bytes(first)
    assert dp.fit(visits(), **options).privacy["epsilon_with_earlier"] > 8
    assert len(dp.Ledger(ledger).summary()["releases"]) == 1
