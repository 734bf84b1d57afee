"""The tests that CI runs on fake devices, on real ones."""

import argparse
import os
import subprocess
import sys
from importlib.util import find_spec
from xml.etree import ElementTree

MISSING = 'Not run: it needs `pip install ".[{}]"`.'


def run(options: argparse.Namespace) -> tuple[str, bool]:
    if not (find_spec("pytest") and find_spec("hypothesis")):
        return MISSING.format("dev"), False
    report = options.scratch / "tests.xml"
    environment = {name: value for name, value in os.environ.items() if name != "USE_HUB_KERNELS"}  # as users have it
    command = [sys.executable, "-m", "pytest", "-q", options.tests, f"--junitxml={report}"]
    status = subprocess.run(command, env=environment, check=False).returncode
    cases = list(ElementTree.parse(report).iter("testcase"))
    failed = [case.get("name") for case in cases if any(part.tag in ("failure", "error") for part in case)]
    skipped = sum(case.find("skipped") is not None for case in cases)
    counts = f"{len(cases) - len(failed) - skipped} passed, {len(failed)} failed and {skipped} were skipped."
    return "\n".join([f"In `{options.tests}`, {counts}", *(f"\n- `{name}`" for name in failed)]), status == 0
