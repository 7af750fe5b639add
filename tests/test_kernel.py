from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import dppca_spark as dp
from dppca_spark.core import kernel
from dppca_spark.core.kernel import sum_between, sum_within
from dppca_spark.core.pairs import group_sum
from dppca_spark.core.signs import CustomSign, Sign
from tests.support import brute_kendall, xi_of

N, P = 330, 4
# The promise is 1e-10; staying a hundred times below it shows that it is not a near thing.
TOLERANCE = 1e-12


def hard_tables():
    random = np.random.default_rng(1)
    x = random.normal(size=(N, P))
    halves = random.integers(2, size=(N, 1))
    return {
        "plain": x,
        "offset 1e9": x + 1e9,
        "one row at 1e300": np.vstack([x[1:], np.full(P, 1e300)]),
        "scaled by 1e-300": x * 1e-300,
        "subnormal": x * 1e-320,
        "differences overflow": np.clip(x, -1.7, 1.7) * 1e308,
        "two clusters": x + 1e6 * halves,
        "nested clusters": x + 1e6 * halves + 1e12 * random.integers(2, size=(N, 1)),
        "just outside the close test": x + 22 * halves,
        "uneven columns": x * [1e-9, 1, 1e3, 1e12],
        "90% equal": np.where(random.random((N, 1)) < 0.9, x[0], x),
        "three values": x[random.integers(3, size=N)],
        "one ulp apart": 1e3 * halves + 1 + np.spacing(1e3 * halves + 1.0) * random.integers(2, size=(N, P)),
        "every scale": x * 10.0 ** random.integers(-300, 300, size=(N, 1)),
        "integers on the radius": random.integers(-2, 3, size=(N, P)) + 1e6 * halves,
        "one column": x[:, :1],
    }


def step(r):
    return np.where(r < 1, 0.25, np.where(r <= 2, 1.5, 0.5))


SIGNS = {
    "spherical": (Sign(), xi_of("spherical")),
    **{name: (Sign(name, 2.0), xi_of(name, 2.0)) for name in ("winsor", "quad", "ball")},
    "shell": (Sign("shell", 2.0, 1.0), xi_of("shell", 2.0, 1.0)),
    "gentle": (Sign("redescending", 3.0, 0.5), xi_of("redescending", 3.0, 0.5)),
    "steep": (Sign("redescending", 2 + 1e-9, 2 - 1e-9), xi_of("redescending", 2 + 1e-9, 2 - 1e-9)),
    "own step": (CustomSign(step, 1.5), step),
}


@pytest.fixture(params=[False, True], ids=["plain", "avx512"])
def each_tuning(request, monkeypatch):
    """Either processor's choices run on any machine."""
    monkeypatch.setattr(kernel, "has_avx512", lambda: request.param)


def kendall(rows, sign, **options):
    return sum_within(rows, sign, **options) * 2 / (len(rows) * (len(rows) - 1))


@pytest.mark.parametrize("sign_name", SIGNS)
@pytest.mark.parametrize("table", hard_tables())
def test_kernels_match_a_long_double_loop(table, sign_name):
    rows, (sign, xi) = hard_tables()[table], SIGNS[sign_name]
    assert np.linalg.norm(kendall(rows, sign) - brute_kendall(rows, xi) / sign.bound**2) < TOLERANCE
    grouped = np.mean([brute_kendall(group, xi) for group in np.split(rows, 5)], axis=0) / sign.bound**2
    assert np.linalg.norm(group_sum(rows, np.arange(N) // (N // 5), sign) / N - grouped) < TOLERANCE


@pytest.mark.parametrize("table", ["nested clusters", "90% equal", "every scale", "integers on the radius"])
@pytest.mark.parametrize("sign_name", ["spherical", "ball"])
def test_block_size_and_row_order_change_nothing(table, sign_name, each_tuning):
    rows, sign = np.tile(hard_tables()[table], (4, 1)), SIGNS[sign_name][0]
    expected = brute_kendall(rows[:N], SIGNS[sign_name][1]) / sign.bound**2 * 16 * (N - 1) / (4 * (4 * N - 1))
    for block in (37, 300, 4096):
        shuffled = np.random.default_rng(block).permutation(rows)
        assert np.linalg.norm(kendall(shuffled, sign, block=block) - expected) < TOLERANCE


@pytest.mark.parametrize("width", [30, 130, 700])
@pytest.mark.slow
def test_wide_rows_near_the_close_test_stay_within_the_bound(width):
    random = np.random.default_rng(2)
    rows = random.normal(size=(60, width)) + np.repeat([[0], [0], [0], [6], [11], [22]], 10, axis=0)
    assert np.linalg.norm(kendall(rows, Sign()) - brute_kendall(rows)) < TOLERANCE


@pytest.mark.slow
def test_wide_rows_over_several_tiles_give_the_loops_matrix(each_tuning):
    rows = np.random.default_rng(3).normal(size=(530, 60))
    assert np.linalg.norm(kendall(rows, Sign()) - brute_kendall(rows)) < TOLERANCE


@pytest.mark.skipif(not Path("/proc/cpuinfo").exists(), reason="needs Linux to list the processor's features")
def test_the_processor_is_recognized():
    assert kernel.has_avx512() == ("avx512dq" in Path("/proc/cpuinfo").read_text())


@given(arrays(float, (48, 3), elements=st.floats(allow_nan=False, allow_infinity=False)))
def test_any_finite_table_is_within_the_bound(rows):
    expected = brute_kendall(rows)
    assert np.linalg.norm(kendall(rows, Sign()) - expected) < TOLERANCE
    assert np.linalg.norm(group_sum(rows, np.zeros(48, int), Sign()) / 48 - expected) < TOLERANCE


def test_one_far_row_leaves_other_pairs_exact():
    rows = hard_tables()["plain"] * 1e-20
    far = np.full((1, P), 1e300)
    whole = sum_within(np.vstack([far, rows]), Sign()) - sum_between(far, rows, Sign())
    assert np.linalg.norm(whole * 2 / (N * (N - 1)) - brute_kendall(rows)) < TOLERANCE


def test_a_radius_far_beyond_the_data_gives_the_covariance():
    rows = hard_tables()["plain"]
    assert np.allclose(kendall(rows, Sign("winsor", 1e12)) * 1e24, np.cov(rows.T), rtol=1e-10)


def test_own_lengths_are_clipped_and_non_finite_ones_count_as_zero():
    sign = CustomSign(lambda r: np.array([-1.0, 1.0, 9.0, np.nan, np.inf]), 2.0)
    assert sign.length(np.ones(5)).tolist() == [0, 0.5, 1, 0, 0]


@pytest.mark.parametrize("name", ["winsor", "quad", "ball", "shell", "gentle", "steep"])
def test_bound_is_the_largest_length(name):
    sign, xi = SIGNS[name]
    assert sign.bound == pytest.approx(xi(np.r_[np.linspace(1e-6, 4, 400_001), 2 - 1e-9, 2]).max(), rel=1e-8)


def test_a_vectorized_sign_is_not_rounded_by_its_first_pair():
    sign = CustomSign(np.vectorize(lambda r: 1 if r > 1 else r), 1)
    assert sign.length(np.array([5.0, 0.5])).tolist() == [1, 0.5]


def test_groups_of_unequal_size_weigh_by_their_rows():
    rows, drawn = hard_tables()["two clusters"][:60], np.random.default_rng(0).integers(15, size=60)
    groups = [group for number in range(15) if len(group := rows[drawn == number]) > 1]
    assert np.allclose(
        group_sum(rows, drawn, Sign()), sum(len(group) * brute_kendall(group) for group in groups)
    )


def test_groups_of_two_give_the_matrix_of_all_pairs_although_many_rows_are_alone():
    rows = np.random.default_rng(0).normal(size=(8000, 2)) * [3, 1]
    found = dp.fit(rows, method="kendall", pairs="groups", group_size=2).matrix
    assert np.allclose(
        found, np.diag([0.75, 0.25]), atol=0.03
    )  # In a plane, the shares are as the deviations.
