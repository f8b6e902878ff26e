"""The warning category for problems in the user's data."""

import os
import warnings
from pathlib import Path

# With the trailing separator, so that it is not a prefix of another package's directory.
_PACKAGE_PREFIX = f"{Path(__file__).parent}{os.sep}"


class DataWarning(UserWarning):
    """The data has a problem that does not stop the computation.

    Examples are invalid values that are read as missing, a column that may leak the target, and
    new rows that differ from the training data. The command line prints the same messages. Use the
    `warnings` module to ignore them, or to turn them into errors.

    Examples
    --------
    >>> import warnings
    >>> import cookoff
    >>> with warnings.catch_warnings(action="ignore", category=cookoff.DataWarning):
    ...     warnings.warn("This is not shown.", cookoff.DataWarning)
    """


def warn_about_data(message: str) -> None:
    """Issue a `DataWarning` that is attributed to the first caller outside this package."""
    warnings.warn(message, DataWarning, skip_file_prefixes=(_PACKAGE_PREFIX,))
