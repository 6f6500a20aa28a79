"""The global random generators of Python, NumPy and torch. Those that the opening has not seeded differ by rank."""

import sys
from typing import Any

MODULES = ("random", "numpy.random", "torch")
_WORDS = 624
"""A Mersenne Twister renews its state after drawing this many words."""
_MOST_RENEWALS = 64


class Generators:
    def __init__(self) -> None:
        self._python_state: Any = None
        self._numpy_state: Any = None
        self._torch_seed: int | None = None
        for name in MODULES:
            self.note_import(name)

    def note_import(self, name: str) -> None:
        """Remember how a generator began. The job may have a module of its own with one of these names."""
        module: Any = sys.modules.get(name)
        if name == "random" and self._python_state is None and hasattr(module, "getstate"):
            self._python_state = module.getstate()
        elif name == "torch" and self._torch_seed is None and hasattr(module, "default_generator"):
            self._torch_seed = module.default_generator.initial_seed()

    def forget_draws(self) -> None:
        self._numpy_state = _numpy_position()

    def has_drawn(self) -> bool:
        """Tell if NumPy's has been drawn from unseeded since `forget_draws`. No hook sees that call being made."""
        return self._numpy_state is not None and _numpy_position() not in (None, self._numpy_state)

    def reseed_the_unseeded(self) -> None:
        if self._python_state and not self._is_python_seeded():
            sys.modules["random"].seed()
        if generator := _unseeded_numpy():
            generator.state = type(generator)().state
        if self._torch_seed is not None and sys.modules["torch"].default_generator.initial_seed() == self._torch_seed:
            sys.modules["torch"].default_generator.seed()

    def _is_python_seeded(self) -> bool:
        """It keeps no seed, so see whether mere draws lead from its first state to the present one."""
        random = sys.modules["random"]
        replay = random.Random()
        replay.setstate(self._python_state)
        for _ in range(_MOST_RENEWALS):
            if replay.getstate()[1][:_WORDS] == random.getstate()[1][:_WORDS]:
                return False
            replay.getrandbits(32 * _WORDS)
        return True


def _numpy_position() -> tuple[int, int] | None:
    state = generator.state["state"] if (generator := _unseeded_numpy()) else None
    return (state["pos"], int(state["key"][1])) if state else None


def _unseeded_numpy() -> Any:
    generator: Any = getattr(getattr(sys.modules.get("numpy.random.mtrand"), "_rand", None), "_bit_generator", None)
    # `numpy.random.seed` clears the sequence that it began with.
    return generator if type(generator).__name__ == "MT19937" and generator._seed_seq is not None else None
