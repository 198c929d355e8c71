"""Stands in for lehr.commands.gpu_check.worker. The part's name lists checks, each named for what it does."""

import json
import os
import signal
import subprocess
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path

signal.signal(signal.SIGUSR1, signal.SIG_IGN)
part, _, scratch, descriptor = sys.argv[1:]
if part == "unimportable":
    sys.exit("No module named 'torch'")
connection = Connection(int(descriptor))
while True:
    check = connection.recv_bytes().decode()
    if check:
        print(f"starting {check}", flush=True)
    if check in ("crash", "study"):
        os.kill(os.getpid(), signal.SIGKILL)
    if check == "hang":
        rank = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True)
        Path(scratch, "rank").write_text(str(rank.pid))
        time.sleep(600)
    figures = {"checks": part.split(","), "device": "cpu", "pid": os.getpid(), "loss": float("nan")}
    status = "failed" if check in ("error", "wrong") else "ok"
    answer = {"status": status, "detail": "A fake", "figures": {} if check == "error" else figures}
    connection.send_bytes(json.dumps(answer).encode())
