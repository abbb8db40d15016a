import os

import pytest
import torch

from nanoground.errors import UserError
from nanoground.model import devices
from tests.train_helpers import rows_file, train


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    """One whose torch finds no GPU, with an environment of the test's own."""
    names = ("CUDA_", "SLURM_", "GLOO_", *devices.CACHES)
    monkeypatch.setattr(os, "environ", {key: value for key, value in os.environ.items() if not key.startswith(names)})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(devices, "GPU_FILES", tmp_path)


@pytest.mark.parametrize("given", [{"CUDA_VISIBLE_DEVICES": "0,1"}, {"SLURM_JOB_ID": "1", "SLURM_JOB_GPUS": "0"}, {}])
@pytest.mark.parametrize("script", ["sft", "grpo"])
def test_a_job_with_gpus_that_torch_cannot_use_is_refused(tmp_path, given, script):
    os.environ.update(given)
    if not given:
        (tmp_path / "nvidia0").touch()
    with pytest.raises(UserError, match=r"this job has a GPU .*CUDA: 13.0\) cannot use it"):
        train(script, rows_file(tmp_path), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_cpu_can_be_chosen(tmp_path):
    (tmp_path / "nvidia0").touch()
    for no_gpus in ({"SLURM_JOB_ID": "1"}, {"SLURM_JOB_GPUS": "0", "CUDA_VISIBLE_DEVICES": ""}):
        os.environ.update(no_gpus)
        devices.refuse_unusable_gpus()


def test_several_nodes_get_gloos_interface_and_caches_of_their_own(monkeypatch, capsys):
    os.environ.update(WORLD_SIZE="8", LOCAL_WORLD_SIZE="8", MASTER_ADDR="127.0.0.1", TRITON_CACHE_DIR="mine")
    devices.prepare_node()
    assert "VLLM_CACHE_ROOT" not in os.environ
    os.environ["WORLD_SIZE"] = "16"
    devices.prepare_node()
    assert os.environ["VLLM_CACHE_ROOT"].startswith(devices.tempfile.gettempdir())
    assert os.environ["TRITON_CACHE_DIR"] == "mine" and "set GLOO_SOCKET_IFNAME" in capsys.readouterr().err

    renamed = {"ib0": devices.psutil.net_if_addrs()["lo"]}
    monkeypatch.setattr(devices.psutil, "net_if_addrs", lambda: renamed)
    devices.prepare_node()
    assert os.environ["GLOO_SOCKET_IFNAME"] == "ib0"
