import subprocess
import sys

RACE = """
import gc, sys, threading, time
from nbdist.runtime.frames import main_stack

class Garbage:
    def __init__(self):
        self.cycle = self

    def __del__(self):
        time.sleep(1e-5)  # lets go of the GIL, as freeing a tensor does

def nest(depth):
    return depth and nest(depth - 1) + other(1, 2, 3)

def other(*args):
    return len(args)

def watch():
    for turn in range(5000):
        Garbage()
        gc.set_threshold(gc.get_count()[0] + turn % 9 + 1)
        seen.update(frame.f_code.co_name for frame in main_stack())

seen = set()
sys.setswitchinterval(1e-5)
watcher = threading.Thread(target=watch)
watcher.start()
while watcher.is_alive():
    nest(30)
assert "nest" in seen and gc.isenabled()
"""


def test_reading_the_stack_survives_a_collection():
    assert subprocess.run([sys.executable, "-c", RACE], timeout=120).returncode == 0
