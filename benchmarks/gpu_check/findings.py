"""The rows of the table, and the kernels that any process has reported on."""

import re
from dataclasses import dataclass, field
from typing import Literal

_FALLBACK = re.compile(r"the slower reference in place of (?:the GPU kernel )?(.+?), since (.*)")
_MAX_DETAIL = 900


@dataclass(frozen=True)
class Row:
    check: str
    result: Literal["ok", "FAILED", "not run"]
    detail: str

    def cells(self) -> list[str]:
        detail = " ".join(self.detail.replace("|", "/").split())
        return [self.check, self.result, detail[:_MAX_DETAIL]]


@dataclass
class Kernels:
    passed: set[str] = field(default_factory=set)
    fell_back: dict[str, str] = field(default_factory=dict)
    """The reason for each."""

    def read(self, output: str) -> None:
        for kernel, reason in _FALLBACK.findall(output):
            self.fell_back.setdefault(kernel, reason)

    def rows(self, expects_some: bool) -> list[Row]:
        rows = [Row(name, "FAILED", f"fell back, since {why}") for name, why in self.fell_back.items()]
        if passed := sorted(self.passed - set(self.fell_back)):
            return [Row("kernels at the timed sizes", "ok", ", ".join(passed)), *rows]
        if expects_some:
            return [Row("kernels at the timed sizes", "FAILED", "no fast kernel was used"), *rows]
        return rows
