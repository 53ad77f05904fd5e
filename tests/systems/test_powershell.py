"""Printed commands, as PowerShell itself parses them."""

import json
import os
import random
import shutil
import sys

import pytest
from harness import ROOT, put, run

from latentloom.system.host.powershell import quoted, quoted_program

PWSH = shutil.which(
    "pwsh", path=f"{ROOT / '.venvs/powershell/bin'}{os.pathsep}{os.environ['PATH']}"
)


@pytest.mark.engine("torch")
@pytest.mark.skipif(not PWSH or os.name != "posix", reason="needs PowerShell 7 and a shell script")
def test_powershell_passes_on_each_word_unchanged(tmp_path):
    rng, letters = random.Random(0), "ab1 .\\/:-'\"`$@#;&|(){},<>=%é写‘’“”"
    words = ["@demo", "C:\\My photos\\été", "1e-4", "0x10", "$(exit 3)", "it's"]
    words += ["".join(rng.choices(letters, k=rng.randint(1, 8))) for _ in range(200)]
    echo = f"#!{sys.executable}\nimport json, sys; print(json.dumps(sys.argv[1:]))"
    (program := put(tmp_path, {"it's mine/echo": echo}) / "it's mine/echo").chmod(0o755)
    line = " ".join(
        [quoted_program(str(program)), *(f"{quoted(x)} --a={quoted(x)}" for x in words)]
    )
    script = put(tmp_path, {"line.ps1": line}) / "line.ps1"
    quiet = dict(POWERSHELL_TELEMETRY_OPTOUT=1, POWERSHELL_UPDATECHECK="Off", HOME=tmp_path)
    done = run(
        PWSH, "-NoProfile", "-File", script, DOTNET_SYSTEM_GLOBALIZATION_INVARIANT=1, **quiet
    )
    assert json.loads(done.stdout) == [each for x in words for each in (x, f"--a={x}")]
