"""Outside a call, PyTorch's own samples give on uneven shards what they give unsharded. `EXHAUSTIVE=1` runs all."""

import pytest

from tests.harness import operator_tables, ranks

pytest.importorskip("expecttest")  # The tables need it.


@pytest.fixture(scope="module")
def pool():
    with ranks.Pool(3) as pool:
        yield pool


@pytest.mark.slow
@pytest.mark.timeout(0 if ranks.EXHAUSTIVE else 300)
@pytest.mark.parametrize("table", ["operators", "lists", "modules", "optimizers"])
def test_none_is_wrong_and_nearly_all_work(pool, table, monkeypatch):
    if ranks.EXHAUSTIVE:
        monkeypatch.setattr(ranks, "PATIENCE_S", 7200)
    tallies = pool.run(getattr(operator_tables, table)).values()
    right, raised, wrong = (
        {case for tally in tallies for case in tally.get(kind, ())} for kind in ("right", "raised", "wrong")
    )
    print(f"{table}: {len(right)} right, {len(raised)} raised, {len(wrong)} wrong", *sorted(raised), sep="\n")
    assert not wrong, "\n".join(sorted(wrong))
    assert len(right) > 10 and len(raised) <= len(right) / 99
