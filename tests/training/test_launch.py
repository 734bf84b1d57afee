import json

import pytest
import torch
from accelerate import ParallelismConfig

from scl_hf.errors import InputError
from tests import tiny

OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12040). Please update your GPU driver."


@pytest.fixture
def broken_cuda(monkeypatch):
    def init():
        raise RuntimeError(OLD_DRIVER)

    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available=False: None)
    monkeypatch.setattr(torch.cuda, "init", init)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)


@pytest.mark.parametrize("sharding", [None, "ACCELERATE_USE_DEEPSPEED", "ACCELERATE_USE_FSDP"])
def test_a_launch_for_gpus_stops_with_the_reason_why_cuda_does_not_start(broken_cuda, monkeypatch, tmp_path, sharding):
    monkeypatch.setenv("LOCAL_RANK", "0")
    if sharding:
        monkeypatch.setenv(sharding, "true")
    with pytest.raises(InputError, match=r"CUDA does not start: .* too old \(found version 12040\)\. torch .*use_cpu"):
        tiny.arguments(tmp_path)


def test_one_process_takes_the_cpu_only_if_there_is_no_gpu_or_it_is_asked_to(broken_cuda, monkeypatch, tmp_path):
    assert tiny.arguments(tmp_path).use_cpu
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(InputError, match="too old"):
        tiny.arguments(tmp_path)
    assert tiny.arguments(tmp_path, use_cpu=True).device.type == "cpu"


@pytest.mark.parametrize("name", ["tp_size", "cp_size", "sp_size"])
def test_model_parallelism_from_an_accelerate_yaml_is_refused(monkeypatch, tmp_path, name):
    monkeypatch.setenv(f"PARALLELISM_CONFIG_{name.upper()}", "1")  # as the launcher hands it over
    tiny.arguments(tmp_path)
    monkeypatch.setenv(f"PARALLELISM_CONFIG_{name.upper()}", "2")
    with pytest.raises(InputError, match=f"not supported, but parallelism_config_{name} is 2"):
        tiny.arguments(tmp_path)


def test_model_parallelism_from_the_arguments_is_refused(tmp_path):
    with pytest.raises(InputError, match="cp_size is 2"):
        tiny.arguments(tmp_path, parallelism_config=ParallelismConfig(cp_size=2))


@pytest.mark.parametrize("config", [{"tensor_parallel": {"autotp_size": 2}}, {"sequence_parallel_size": 2}])
def test_model_parallelism_in_a_deepspeed_config_is_refused_however_that_is_given(monkeypatch, tmp_path, config):
    file = tmp_path / "deepspeed.json"
    file.write_text(json.dumps(config))
    for given in (config, str(file)):
        with pytest.raises(InputError, match=r"DeepSpeed's .*_size is 2"):
            tiny.arguments(tmp_path, deepspeed=given)
    monkeypatch.setenv("ACCELERATE_DEEPSPEED_CONFIG_FILE", str(file))
    with pytest.raises(InputError, match=r"DeepSpeed's .*_size is 2"):
        tiny.arguments(tmp_path)
