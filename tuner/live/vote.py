"""Configs check each other: for each output, they fall into groups that agree, and the majority is right."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from tuner.live.outputs import Outputs

# Each group keeps a copy of its output. Beyond this many, a config that fits none stands alone without one.
_MOST_COPIES = 6


@dataclass(eq=False)
class _Group:
    value: Any
    members: list[str]
    differences: dict[int, str] = field(default_factory=dict)
    """How it differs from each earlier group, by that one's position."""


@dataclass(frozen=True)
class Verdict:
    wrong: dict[str, str]
    """The configs that disagree with most of the others, and how."""
    agreed: list[str]
    """The outputs that most configs write alike. Without one, nothing is verified and nobody is wrong."""
    disputed: list[str]
    """The outputs that have no majority, as scratch space has none."""


class Vote:
    """A config's outputs are given by name, with None for an argument that it left as it was.

    Two kinds of difference are no fault, as long as another output checks the config: leaving one of the
    arguments in `scratch` alone, and splitting the same total into other partial sums.
    """

    def __init__(self, outputs: Outputs, scratch: Collection[str] = ()) -> None:
        self.outputs, self._compare, self._scratch = outputs, outputs.difference, scratch
        self._groups: dict[str, list[_Group]] = {}
        self.voters: list[str] = []

    def cast(self, voter: str, outputs: Mapping[str, Any]) -> None:
        """Count a config's outputs. They replace any that it gave before."""
        self.withdraw(voter)
        writes_results = any(
            value is not None for name, value in outputs.items() if name not in self._scratch
        )
        for name in dict.fromkeys([*self._groups, *outputs]):
            if name not in self._groups:  # The earlier voters had no such output.
                self._groups[name] = [_Group(None, list(self.voters))] if self.voters else []
            if not (outputs.get(name) is None and name in self._scratch and writes_results):
                self._join(name, voter, outputs.get(name))
        self.voters.append(voter)

    def withdraw(self, voter: str) -> None:
        for members in (self.voters, *(one.members for groups in self._groups.values() for one in groups)):
            if voter in members:
                members.remove(voter)

    def repeats(self, voter: str, outputs: Mapping[str, Any]) -> bool:
        """Whether another run of a config is again with the majority, on every output that has one."""
        majorities = {name: self._majority(name) for name in self._groups}
        return not any(
            self._compare(name, group.value, outputs.get(name))
            for name, group in majorities.items()
            if group and voter in group.members
        )

    def verdict(self) -> Verdict:
        majorities = {name: group for name in self._groups if (group := self._majority(name))}
        agreed = [name for name, group in majorities.items() if group.value is not None]
        disputed = [
            name
            for name, groups in self._groups.items()
            if name not in majorities and any(one.value is not None and one.members for one in groups)
        ]
        wrong: dict[str, str] = {}
        for name, majority in majorities.items() if agreed else ():
            groups = self._groups[name]
            tally = f"{len(majority.members)} of {sum(len(one.members) for one in groups)} configs"
            for group in (one for one in groups if one is not majority and one.members):
                if len(agreed) > 1 and self.outputs.are_partial_sums(name, majority.value, group.value):
                    continue
                how = group.differences.get(groups.index(majority))
                how = how or self._compare(name, majority.value, group.value) or "differs"
                for voter in group.members:
                    wrong.setdefault(voter, f"{name} {how}, going by {tally}")
        return Verdict(wrong, agreed, disputed)

    def is_blank(self) -> bool:
        """Whether all that the configs agree on is too empty to show a wrong one."""
        majorities = ((name, self._majority(name)) for name in self._groups)
        return all(
            self.outputs.is_blank(name, group.value)
            for name, group in majorities
            if group and group.value is not None
        )

    def _join(self, name: str, voter: str, value: Any) -> None:
        groups, differences = self._groups[name], {}
        for position, group in sorted(
            enumerate(groups[:_MOST_COPIES]), key=lambda pair: -len(pair[1].members)
        ):
            if not (difference := self._compare(name, group.value, value)):
                group.members.append(voter)
                return
            differences[position] = difference
        groups.append(_Group(value if len(groups) < _MOST_COPIES else (), [voter], differences))

    def _majority(self, name: str) -> _Group | None:
        groups = self._groups[name]
        voters = sum(len(one.members) for one in groups)
        return next((one for one in groups if len(one.members) > max(1, voters // 2)), None)
