"""The cases of `bench.copy_head`, on whichever device there is."""

import pytest

from bench.copy_head import CASES, CONTENDERS, bart_base, contending, make_job


@pytest.mark.parametrize("contender", CONTENDERS)
@pytest.mark.parametrize("name", CASES)
def test_bart_base_copy_head(name, contender, measure, device, dtype, tiny):
    case = CASES[name]._replace(rows=2, source=8, target=4) if tiny else CASES[name]
    measure(make_job(contending(bart_base(tiny), contender), case, device, dtype))
