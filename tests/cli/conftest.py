import os
import subprocess
import sys
from typing import NamedTuple

import pytest

from xbuf._cli.main import main


class Result(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def lines(self):
        """The output with its columns squeezed."""
        return [" ".join(line.split()) for line in self.out.splitlines()]


@pytest.fixture(autouse=True)
def _plain_surroundings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("FORCE_COLOR", "NO_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def cli(capsys):
    """Run a command line in this process."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ending:
            main(list(map(str, arguments)))
        return Result(ending.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture
def process():
    """Run `python -m xbuf` in a process of its own."""

    def run(*arguments, python=(), stdout=subprocess.PIPE, **env):
        command = [sys.executable, *python, "-m", "xbuf", *arguments]
        done = subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, text=True, env=os.environ | env)
        return Result(done.returncode, done.stdout, done.stderr)

    return run
