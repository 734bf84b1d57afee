import torch

from scl_hf.compat.causal_lm import report_finishing
from tests import tiny


def test_generate_reports_before_each_pass_and_once_at_its_end():
    model, reports = tiny.backbone(), []
    report_finishing(model, reports.append)
    model.generate(torch.tensor([[0, 5]]), max_new_tokens=2, eos_token_id=None)
    assert list(map(bool, reports)) == [False, False, True]
