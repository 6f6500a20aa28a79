class PhalanxError(Exception):
    """A fault that the user can mend. The message says what failed, where, and what to do."""
