import lm_eval.api.model
import lm_eval.api.task

from scl_hf.compat.lm_eval_output import quiet_lm_eval


def test_lm_evals_bars_are_off_inside_and_back_afterwards():
    for module in (lm_eval.api.model, lm_eval.api.task):
        with quiet_lm_eval():
            assert module.tqdm([]).disable
        assert not module.tqdm([]).disable
