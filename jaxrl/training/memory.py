"""What a run keeps in memory, checked against the host's and the device's before it starts."""

from typing import Literal, NamedTuple

from jaxrl.errors import require
from jaxrl.ops import switch
from jaxrl.parallel.mesh import DeviceMesh
from jaxrl.process import machine


class Need(NamedTuple):
    """The memory that one part of a run takes."""

    size: int
    place: Literal["host", "device", "both"]
    subject: str  # of a sentence, with its verb: "Rollouts of 8 environments x 4 steps need"
    flags: str  # that lower it

    def __str__(self) -> str:
        return f"{self.subject} {self.size / 1e9:,.1f} GB"


class Memory:
    """The parts of a run, by name. An update's temporary arrays are not among them."""

    def __init__(self, mesh: DeviceMesh) -> None:
        self._mesh, self._needs = mesh, dict[str, Need]()

    def add(self, name: str, need: Need) -> None:
        """Counts a part, and refuses the run if that part or the sum no longer fits."""
        self._needs[name] = need
        if switch.on_cpu():
            _require_room([*self._needs.values()], machine.available_bytes(), "this machine")
        else:
            _require_room(self._on("host"), machine.available_bytes(), "this machine")
            _require_room(self._on("device"), self._mesh.bytes_of_each_device(), "the device")

    def left_on_device(self) -> int:
        """The bytes of a learning device that no part has taken."""
        return self._mesh.bytes_of_each_device() - sum(x.size for x in self._on("device"))

    def _on(self, place: str) -> list[Need]:
        return [x for x in self._needs.values() if x.place in (place, "both")]


def _require_room(needs: list[Need], room: int, owner: str) -> None:
    has, total = f"{owner} has {room / 1e9:,.1f} GB", sum(x.size for x in needs)
    for need in needs:
        require(need.size <= room, f"{need}, and {has}. Lower {need.flags}.")
    largest = sorted(needs, reverse=True)[:3]
    require(
        total <= room,
        f"The run needs {total / 1e9:,.1f} GB in all, and {has}. The largest parts:"
        + "".join(f"\n  {need}. Lower {need.flags}." for need in largest),
    )
