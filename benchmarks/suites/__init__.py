"""The asv suites. They also run on older commits, so they use the public interface alone.

asv runs and shows them in the order of their names, so every name sorts after `inverse`.
"""

import os

# asv installs the commits in turns, in one place. With one cache, each turn would compile again.
if {"ASV_ENV_DIR", "ASV_COMMIT"} <= os.environ.keys():
    os.environ["NUMBA_CACHE_DIR"] = "{ASV_ENV_DIR}/kernels/{ASV_COMMIT}".format_map(os.environ)
