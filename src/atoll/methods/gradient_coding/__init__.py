"""`--sync coded`, `sr-sgc` and `m-sgc`: redundant computation, so that a step need not wait for stragglers."""

import math

from atoll.methods.gradient_coding.sequential import Multiplexed, SelectiveRepeat
from atoll.sync.presets import SyncMethod
from atoll.sync.rounds.scheduler import RoundContext, RoundScheduler


class GradientCodingMethod(SyncMethod):
    def has_scheduler(self, num_islands: int) -> bool:
        return num_islands > 1

    def make_scheduler(self, context: RoundContext) -> RoundScheduler:
        return SelectiveRepeat(context, self.spare_islands, self.settings.burst, self.settings.grace)

    @property
    def spare_islands(self) -> int:
        return self.settings.stragglers

    def weight_copies(self, num_islands: int) -> int:
        return 2 + num_islands * self.steps_in_flight

    def describe(self) -> str:
        return f"coded gradients, which can do without {self.settings.stragglers} of the islands"


class _SequentialMethod(GradientCodingMethod):
    def describe(self) -> str:
        settings = self.settings
        pattern = f"{settings.stragglers} late in any {settings.window} rounds, each for up to {settings.burst}"
        return f"coded gradients ({settings.kind.upper()}), for {pattern}, with a grace of {settings.grace:g}"


class SelectiveRepeatMethod(_SequentialMethod):
    @property
    def steps_in_flight(self) -> int:
        return self.settings.burst + 1

    @property
    def spare_islands(self) -> int:
        settings = self.settings
        return math.ceil(settings.burst * settings.stragglers / (settings.window - 1 + settings.burst))


class MultiplexedMethod(_SequentialMethod):
    def make_scheduler(self, context: RoundContext) -> RoundScheduler:
        settings = self.settings
        return Multiplexed(context, settings.stragglers, settings.burst, settings.window, settings.grace)

    @property
    def steps_in_flight(self) -> int:
        return self.settings.window - 1 + self.settings.burst

    @property
    def spare_islands(self) -> int:
        # All islands may be stragglers, since M-SGC then needs no code.
        return self.settings.stragglers - 1


SYNC_METHODS = {"coded": GradientCodingMethod, "sr-sgc": SelectiveRepeatMethod, "m-sgc": MultiplexedMethod}
