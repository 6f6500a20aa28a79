class PhalanxError(Exception):
    """A fault that the user can mend. The message says what failed, where, and what to do."""


class RunFailed(PhalanxError):
    """A run whose result was asked for did not succeed. The message is what `phalanx why` says."""

    result: object = None
    """From `TorchTrainer.fit`: the `Result`, with the metrics and checkpoints up to the failure."""
