import pytest

import seqweave as sw
from tests.integrations import hosts
from tests.integrations.hosts import CLOSE
from tests.integrations.models import assert_twins, twins
from tests.reference import configs


@pytest.mark.ranks(3)
@pytest.mark.parametrize("build", hosts.BUILDERS)
def test_a_model_matches_one_process_under_every_strategy(build):
    for number, config in enumerate(configs(3)):
        model, call = build()
        cp = sw.ContextParallel(config)
        model, alone = twins(model, cp)
        if number == 1:
            model.enable_gradient_checkpointing()
        with cp.record():
            assert_twins(model, alone, **call, return_dict=bool(number), close=CLOSE)
