import subprocess
import sys

from tests.train_helpers import ROOT

PROGRAM = """
import time
from nanoground.data.prefetch import prefetch

class Endless:
    def __getitem__(self, key):
        time.sleep(key * 1000)
        return "first"

closed, unfinished = (prefetch(Endless(), iter(range(9)), 2) for _ in range(2))
print(next(closed), closed.close(), next(unfinished))
"""


def test_a_program_exits_though_its_workers_are_busy():
    done = subprocess.run([sys.executable, "-c", PROGRAM], cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout, done.stderr) == (0, "first None first\n", "")
