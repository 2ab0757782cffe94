"""What a layout check finds."""

import dataclasses
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Difference:
    """How far one tensor is from its value on one device.

    Attributes:
        relative: The size of the difference over the size of the tensor; see docs/checking.md.
        absolute: The largest difference in one entry.
        name: The tensor's, or the variable's.
        step: The step, counted from 1.
    """

    relative: float
    absolute: float
    name: str
    step: int


@dataclass(frozen=True)
class Departure:
    """The first tensor, in the order of building, that differs from its value on one device."""

    tensor: str
    operation: str
    shape: str
    split: tuple[str, ...]  # The rules that split the operation's inputs or outputs.
    function: str | None  # Where a slicewise operation's function is defined.
    relative: float
    step: int

    def __str__(self) -> str:
        lines = [
            f"First to depart, in step {self.step}: {self.tensor} {self.shape}, "
            f"off by {self.relative:.1e}.",
            f"It is made by a {self.operation}"
            + (f" under {', '.join(self.split)}." if self.split else "."),
        ]
        if self.function:
            lines.append(
                f"Its function, {self.function}, sees one slice at a time. It must treat the "
                "entries along each splittable dimension independently."
            )
        return "\n".join(lines)


@dataclass(frozen=True)
class LayoutResult:
    """The largest differences under one layout."""

    mesh_shape: str
    layout: str
    ok: bool
    loss: Difference
    gradients: Difference
    weights: Difference
    first_departure: Departure | None = None

    def __str__(self) -> str:
        verdict = "ok" if self.ok else "MISMATCH"
        lines = [f"{verdict}: --mesh_shape={self.mesh_shape} --layout={self.layout}"]
        for what in ("loss", "gradients", "weights"):
            found: Difference = getattr(self, what)
            name = "" if what == "loss" else f"{found.name}, "
            place = f"  ({name}step {found.step})" if found.absolute else ""
            lines.append(
                f"{what:<10} {found.relative:.1e} relative, {found.absolute:.1e} absolute{place}"
            )
        return "\n  ".join(lines + str(self.first_departure or "").splitlines())


@dataclass(frozen=True)
class CheckReport:
    """The results of `meshipu.check_layouts`. Printing it gives the text of `meshipu check`."""

    steps: int
    seed: int
    tolerance: float
    layouts: tuple[LayoutResult, ...]

    @property
    def ok(self) -> bool:
        return all(result.ok for result in self.layouts)

    def to_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, **dataclasses.asdict(self)}

    def __str__(self) -> str:
        agreeing = sum(result.ok for result in self.layouts)
        summary = (
            f"Layouts that agree with one device: {agreeing} of {len(self.layouts)} "
            f"(steps {self.steps}, seed {self.seed}, tolerance {self.tolerance:g})."
        )
        return "\n".join([*map(str, self.layouts), summary])
