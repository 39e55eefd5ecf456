"""A guarded process puts this folder on PYTHONPATH, so that each Python that it starts is guarded.

Python imports this module as it starts. That may be any Python, such as a cloud tool's own.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [folder for folder in sys.path if folder != _HERE]

if sys.version_info >= (3, 11):  # noqa: UP036
    sys.path.insert(0, os.path.abspath(os.path.join(_HERE, "../../../..")))
    from everyrank.tools import guard

    del sys.path[0]
    guard.enter_parents_guard()

# The environment may have a sitecustomize of its own, which this one hides.
_this = sys.modules.pop("sitecustomize")
try:
    import sitecustomize  # type: ignore[import-not-found]  # noqa: F401
except ImportError:
    sys.modules["sitecustomize"] = _this
