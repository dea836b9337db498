"""Says 'ready' and sleeps, without TensorFlow."""

import argparse
import ctypes
import os
import subprocess
import time

parser = argparse.ArgumentParser()
parser.add_argument("--busy", type=int, default=0, help="seconds with the GIL held, at first")
parser.add_argument("--child", action="store_true")
parser.add_argument("--fail_on", help="a SageMaker host. The others end at once")
flags = parser.parse_args()

if flags.child:
    subprocess.Popen(["sleep", "600"], preexec_fn=os.getpid)
if flags.fail_on:
    if flags.fail_on == os.environ["SM_CURRENT_HOST"]:
        raise ValueError(f"a bad row on {flags.fail_on}")
else:
    ctypes.PyDLL(None).sleep(flags.busy)
    print("ready", flush=True)
    time.sleep(600)
