"""The fake devices show the faults that they are there for. With a GPU, the same tests compare them with it."""

import pytest
import torch


def test_tensors_of_two_devices_do_not_mix_but_for_a_number(cuda):
    with cuda:
        values = torch.ones(3, device="cuda")
        assert (values * torch.tensor(2.0))[1:].device == torch.device("cuda:0")
        with pytest.raises(RuntimeError, match="same device"):
            values + torch.ones(3)


@pytest.mark.parametrize(
    ("action", "waits"),
    [
        (lambda x: x.sum().item(), 1),
        (lambda x: x.tolist(), 1),
        (lambda x: bool(x.any()), 1),
        (lambda x: x.cpu(), 1),
        (lambda x: x[x > 0], 1),
        (lambda x: x.nonzero(), 1),
        (lambda x: torch.ones(3).to(x.device), 1),
        (lambda x: torch.tensor([1, 2], device=x.device), 1),
        (lambda x: torch.ones(3).to(x.device, non_blocking=True) * x.sum(), 0),
    ],
)
def test_each_way_to_wait_for_the_device_is_counted(cuda, action, waits):
    with cuda:
        values = torch.ones(3, device="cuda")
        with cuda.counting_waits() as seen:
            action(values)
            assert len(seen()) == waits
