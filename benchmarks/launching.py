"""Starting ranks on this machine under a shipped accelerate config."""

import os
import socket
import sys
from pathlib import Path

CONFIGS = Path(__file__).parents[1] / "accelerate_configs"


def launcher(config: str, ranks: int) -> list[str]:
    """The arguments for `python`, up to the script. The ranks meet on a free port of the loopback interface."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    words = ["--config_file", CONFIGS / f"{config}.yaml", "--num_processes", ranks]
    words += ["--main_process_ip", "127.0.0.1", "--main_process_port", port]
    return ["-m", "accelerate.commands.launch", *map(str, words)]


def rank_environment() -> dict[str, str]:
    """DeepSpeed looks for ninja, which is beside this Python."""
    return os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(CONFIGS.parent),
        "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),
    }
