"""One bad sample at a random place. CUDADBG_SEEDS=16 makes that 208 runs of each kind."""

import os

import pytest

from support import bad_samples, versions

pytestmark = [pytest.mark.gpu, pytest.mark.slow, versions.needs_guards]

SEEDS = range(int(os.environ.get("CUDADBG_SEEDS", "2")))
NEEDS = {"accelerate": ["accelerate"], "Trainer": ["accelerate", "transformers"]}
NEEDS["Lightning"] = ["lightning"]


def check(way):
    for package in NEEDS.get(way, ()):
        pytest.importorskip(package)
    for seed in SEEDS:
        error, bad = bad_samples.run(way, seed)
        assert error.samples == (bad,), (way, seed, str(error))
        assert bad in error.batch and len(error.batch) <= 8
        assert f"images/{bad}.png)" in str(error)

        error, bad = bad_samples.run(way, seed, is_computing=True)
        assert error.samples == (), (way, seed, str(error))
        assert bad in error.batch and len(error.batch) <= 8, (way, seed, str(error))


@pytest.mark.parametrize(
    "way", [way for way in bad_samples.WAYS if way not in [*NEEDS, "compiled"]]
)
def test_the_bad_sample_is_named_and_a_computed_value_names_none(way):
    check(way)


@pytest.mark.child
def test_the_same_under_frameworks_that_fetch_ahead():
    for way in NEEDS:
        check(way)


@pytest.mark.skipif(versions.torch_is_before((2, 10)), reason="compiled guards need PyTorch 2.10")
def test_the_same_in_compiled_code():
    check("compiled")
