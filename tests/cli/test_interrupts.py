import subprocess
import sys

import pytest

# Ctrl-C arrives during the import of NumPy, where each of these would turn it into something else.
PROGRAM = """
import signal, sys, time
from paramtree._cli.main import main

class Callback:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)

def plainly():
    signal.raise_signal(signal.SIGINT)

def in_an_extension():
    try:
        plainly()
    except KeyboardInterrupt:
        raise ImportError("the extension failed to load") from None

def in_a_callback():
    Callback()
    time.sleep(60)

sys.addaudithook(lambda event, args: event == "import" and args[0] == "numpy" and {}())
sys.exit(main(["show", "w.npz"]))
"""


@pytest.mark.parametrize("how", ["plainly", "in_an_extension", "in_a_callback"])
def test_ctrl_c_during_an_import_ends_quietly(how):
    run = subprocess.run([sys.executable, "-c", PROGRAM.format(how)], capture_output=True)
    assert (run.returncode, run.stderr) == (130, b"")
