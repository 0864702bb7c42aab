"""This sets the share of a GPU's memory that JAX takes, or it would leave a quarter unused."""

import os

# jaxlib reads either, and raises if both are set.
_NAMES = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"
_SHARE = 0.92


def share() -> float:
    """Returns the share that the user has set, or else the one that `claim` sets."""
    return float(next(filter(None, map(os.environ.get, _NAMES)), _SHARE))


def claim() -> None:
    """Sets the share unless the user has. JAX reads it as its backend starts."""
    if not any(map(os.environ.get, _NAMES)):
        # The older name is the better known, so a config file that sets one overwrites this.
        os.environ[_NAMES[-1]] = str(_SHARE)
