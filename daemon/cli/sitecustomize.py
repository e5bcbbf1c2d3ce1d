"""`gradwatch run --attach` puts this first on PYTHONPATH. It runs any other of its name too."""

import os
import sys

_here = os.path.dirname(__file__)
sys.path[:] = [each for each in sys.path if each != _here]
try:
    import _gradwatch_boot

    _gradwatch_boot.install()
except ImportError:
    pass  # This Python has no gradwatch. `run` will say that nothing has reported.

_ours = sys.modules.pop(__name__)
try:
    __import__(__name__)
except ImportError as error:
    sys.modules[__name__] = _ours
    if error.name != __name__:
        raise
