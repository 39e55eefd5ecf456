import os
import signal
import sys
import tempfile
from datetime import date
from pathlib import Path

import pytest

from tests import selection
from tests.browsing import address, browser, visit  # noqa: F401  (fixtures)

# A shell starts its background jobs deaf to Ctrl-C, and the tests' children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# So it is with nohup and a hang-up. A handler that does nothing is not inherited.
if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)


# Prepared data goes to a cache of this session's own. Downloads stay where they are.
_CACHE = tempfile.TemporaryDirectory(prefix="everyrank-tests-")
_USERS_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
for variable, folder in (
    ("HF_HOME", "huggingface"),
    ("PIP_CACHE_DIR", "pip"),
    ("UV_CACHE_DIR", "uv"),
):
    os.environ.setdefault(variable, str(_USERS_CACHE / folder))
os.environ["XDG_CACHE_HOME"] = _CACHE.name
# Plain scripts import peft, and so bitsandbytes, which on some CPUs would download this kernel.
os.environ["LOCAL_KERNELS"] = f"kernels-community/quantization-bitsandbytes={_CACHE.name}/none"
os.environ["EVERYRANK_SIMULATE"] = "0"  # or each run of a recipe would simulate its job
# In the environment, so that workers which start after midnight agree.
os.environ.setdefault("DAY", str(date.today().toordinal()))


@pytest.fixture(autouse=True)
def _own_process_state(monkeypatch):
    """``everyrank.start`` installs an excepthook."""
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)


@pytest.hookimpl(tryfirst=True)  # before -m, so that a rotation is the same in every suite
def pytest_collection_modifyitems(config, items):
    only = os.environ.get("ONLY", "").replace(",", " ").split()
    if only:
        left_out = {item for item in items if not selection.belongs_to(item, only)}
    else:
        left_out = selection.resting(items, int(os.environ["DAY"]))
    shard = os.environ.get("SHARD") or "1/1"
    left_out |= {item for item in items if not selection.in_shard(item.nodeid, shard)}
    config.hook.pytest_deselected(items=[item for item in items if item in left_out])
    items[:] = [item for item in items if item not in left_out]


def pytest_report_header():
    return f"DAY={os.environ['DAY']} picks the cases that rotate"
