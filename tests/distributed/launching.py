import os
import socket
import sys
from pathlib import Path

from tests import tiny

CONFIGS = Path(__file__).parents[2] / "accelerate_configs"


def launch_script(config, ranks, script, *words):
    """Run a script of this folder under a shipped accelerate config, on CPUs over loopback."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = ["--config_file", CONFIGS / f"{config}.yaml", "--num_processes", ranks]
    launcher += ["--main_process_ip", "127.0.0.1", "--main_process_port", port]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # DeepSpeed builds with ninja
    environment = os.environ | {
        "PATH": path,
        "PYTHONPATH": str(CONFIGS.parent),
        "CUDA_VISIBLE_DEVICES": "",
        "ACCELERATE_USE_CPU": str(config == "ddp"),  # accelerate would not shard with it; see rank.py
        "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),
    }
    tiny.python(
        "-m", "accelerate.commands.launch", *launcher, Path(__file__).with_name(script), *words, env=environment
    )
