"""The shared keywords that say what is differentiated, and with respect to what."""

import dataclasses
from typing import Self

from kgrad._core.types import Config, TargetLike, Wrt
from kgrad._function.targets import Target
from kgrad._settings.configs import serialize_setting


@dataclasses.dataclass(frozen=True)
class Selection:
    """The values of those keywords, which `of` validates."""

    target: Target = dataclasses.field(default_factory=Target)
    output: str | int | None = None
    #: With a tuple, the result is a dict by these names.
    wrt: str | tuple[str, ...] | None = None
    logits: bool = False
    preprocess: bool | None = None

    @classmethod
    def of(
        cls,
        target: TargetLike,
        output: str | int | None,
        wrt: Wrt,
        logits: bool,
        preprocess: bool | None = None,
        *,
        per_row: bool = False,
    ) -> Self:
        """Validate the keywords. With `per_row`, the target may be an index for each row."""
        if isinstance(output, bool) or not isinstance(output, str | int | None):
            raise TypeError(f"`output` must be a name or a position. Received: output={output!r}")
        names = tuple(wrt) if isinstance(wrt, list | tuple) else (wrt,)
        if wrt is not None and not (
            names and all(isinstance(name, str) for name in names) and len(set(names)) == len(names)
        ):
            raise TypeError(
                "`wrt` must be the name of an input, or the name or path of a layer, such as "
                f"`layer.name`; or a list of distinct ones. Received: wrt={wrt!r}"
            )
        if not isinstance(logits, bool):
            raise TypeError(f"`logits` must be True or False. Received: logits={logits!r}")
        chosen = wrt if isinstance(wrt, str | None) else tuple(wrt)
        return cls(
            Target.of(target, per_row=per_row),
            output,
            chosen,
            logits,
            require_preprocess(preprocess),
        )

    def get_config(self) -> Config:
        return {
            "target": serialize_setting(self.target.setting),
            "output": self.output,
            "wrt": list(self.wrt) if isinstance(self.wrt, tuple) else self.wrt,
            "logits": self.logits,
            **({} if self.preprocess is None else {"preprocess": self.preprocess}),
        }


def require_preprocess(preprocess: bool | None) -> bool | None:
    if not isinstance(preprocess, bool | None):
        raise TypeError(
            f"`preprocess` must be True, False or None. Received: preprocess={preprocess!r}"
        )
    return preprocess
