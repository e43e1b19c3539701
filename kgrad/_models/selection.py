"""The four keywords that say what is differentiated, and with respect to what."""

import dataclasses
from typing import Self

from kgrad._core.types import Config, TargetLike
from kgrad._models.targets import Target
from kgrad._settings.configs import serialize_setting


@dataclasses.dataclass(frozen=True)
class Selection:
    """Validated once, by `of`. It is hashable, and equal selections share a compiled program."""

    target: Target = dataclasses.field(default_factory=Target)
    output: str | int | None = None
    wrt: str | None = None
    logits: bool = False

    @classmethod
    def of(
        cls,
        target: TargetLike,
        output: str | int | None,
        wrt: str | None,
        logits: bool,
        *,
        per_row: bool = False,
    ) -> Self:
        """`per_row` allows an index for each row as the target."""
        if isinstance(output, bool) or not isinstance(output, str | int | None):
            raise TypeError(f"`output` must be a name or a position. Received: output={output!r}")
        if not isinstance(wrt, str | None):
            raise TypeError(
                "`wrt` must be the name of an input, or the name or path of a layer, such as "
                f"`layer.name`. Received: wrt={wrt!r}"
            )
        if not isinstance(logits, bool):
            raise TypeError(f"`logits` must be True or False. Received: logits={logits!r}")
        return cls(Target.of(target, per_row=per_row), output, wrt, logits)

    def get_config(self) -> Config:
        return {
            "target": serialize_setting(self.target.setting),
            "output": self.output,
            "wrt": self.wrt,
            "logits": self.logits,
        }
