"""How gradients are exchanged and applied."""

import numbers
from typing import NamedTuple

from din_parallel.errors import UsageError

LR_SCALES = {"none": 0.0, "linear": 1.0, "sqrt": 0.5}
COMPRESSIONS = ("none", "fp16")


class Options(NamedTuple):
    lr_scale: str = "none"
    warmup_steps: int = 0
    compression: str = "none"
    accumulate: int = 1
    # The steps for which ranks train apart. With 0 they exchange the gradients of every step.
    merge_every: int = 0

    def checked(self) -> "Options":
        for name, choices in (("lr_scale", tuple(LR_SCALES)), ("compression", COMPRESSIONS)):
            if getattr(self, name) not in choices:
                raise UsageError(
                    f"{name} is {getattr(self, name)!r}, but must be one of {', '.join(choices)}."
                )
        for name, least in (("warmup_steps", 0), ("accumulate", 1), ("merge_every", 0)):
            value = getattr(self, name)
            if not isinstance(value, numbers.Integral) or int(value) < least:
                raise UsageError(f"{name} is {value!r}, but must be an integer, {least} or more.")
        if self.merge_every and self.compression != "none":
            raise UsageError(
                "--merge-every exchanges no gradients, so there are none to compress. To send "
                "less, merge less often."
            )
        return self

    @property
    def changes_rate(self) -> bool:
        return self.lr_scale != "none" or self.warmup_steps > 0

    def rate_factor(self, ranks: int, updates_done: int) -> float:
        ramp = min(1.0, (updates_done + 1) / max(1, self.warmup_steps))
        return ramp * float((ranks * self.accumulate) ** LR_SCALES[self.lr_scale])
