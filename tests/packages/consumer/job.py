"""The job that every package must run: see ../installs.py."""

import os
import signal

import numpy as np
import shoal

with shoal.Group() as group:
    group.barrier()
    if group.member == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    total = np.array([group.member + 20])
    group.allreduce(total)
    with shoal.Server({"ps": ["127.0.0.1:0"]}) as server, shoal.Client(server.target) as client:
        print(f"total {client.variable('total', total).read()[0]} of {group.size}")
