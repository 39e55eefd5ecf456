"""What the fork server imports, so that no rank has to."""

import atexit
import gc
import os
import signal

# The frozen objects below are never freed, and an orderly exit would report triton's as leaked.
# Handlers run last to first, so those that the imports register still run.
atexit.register(os._exit, 0)

# Collecting garbage among all these lasting objects would slow the imports, and then every rank.
gc.disable()
# Ctrl-C reaches this process too, and would print a traceback from inside the imports.
on_interrupt = signal.signal(signal.SIGINT, signal.SIG_DFL)
try:
    import torch._dynamo  # DDP and the optimizers need it, and it takes as long as torch
    import torch.distributed.checkpoint
    import torch.distributed.pipelining  # noqa: F401

    import everyrank.launch.rank  # noqa: F401
finally:
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGINT, on_interrupt)
