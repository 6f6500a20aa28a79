"""Whether a job's nodes could ever be placed on a Ray cluster."""

from collections import Counter
from collections.abc import Mapping, Sequence

from phalanx.record.words import counted, size

Amounts = Mapping[str, float]


def misfit(bundle: Amounts, count: int, machines: Sequence[Amounts], unit: str = "node") -> str | None:
    """What was asked and what there is, if the one is more than the other."""
    # The small term keeps a fraction such as an accelerator's 0.001 from rounding down.
    room = sum(min(int(each.get(name, 0) / amount + 1e-9) for name, amount in bundle.items()) for each in machines)
    if room >= count:
        return None
    alike = Counter(_spell({name: each.get(name, 0) for name in bundle}) for each in machines)
    present = " and ".join(f"{counted(number, 'machine')} with {text}" for text, number in alike.items())
    return f"the job asks for {counted(count, unit)} with {_spell(bundle)}, and the cluster has {present or 'none'}"


def _spell(amounts: Amounts) -> str:
    parts = (
        f"{size(int(amount))} of memory" if name == "memory" else f"{amount:g} {name}"
        for name, amount in amounts.items()
    )
    return ", ".join(parts)
