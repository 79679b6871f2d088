"""The failures that atoll reports without a traceback."""


class AtollError(Exception):
    """A failure that is no bug. The message names the cause and, where there is one, the fix."""

    exit_code = 1


class UserError(AtollError):
    """A mistake in flags, files or set-up."""

    exit_code = 2


class Float16Overflow(UserError):
    """A forward pass in float16 has given NaN or infinity."""

    def __init__(self) -> None:
        super().__init__(
            "The model gives NaN or infinity in float16. The activations of some models, such as Gemma, exceed its "
            "range. Run the same command with --dtype float32, or with bfloat16 where the device has it."
        )


class PeerLost(AtollError):
    """Another island died, hung up or missed a deadline."""


class StopOverdue(PeerLost):
    """A stop cannot wait for the step or evaluation under way. As after a lost peer, the last commit stands."""

    def __init__(self) -> None:
        super().__init__("The work under way would delay the stop, so it is dropped.")


class ProcessLost(AtollError):
    """One of this island's own processes has gone, and so has the island."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause}. An island needs all its processes; the same command resumes.")


class ProtocolError(AtollError):
    """A peer sent something that the protocol does not allow."""


class Stopped(AtollError):
    """A signal stopped the run, which has saved its state."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.exit_code = 128 + signal


class StopTraining(Exception):
    """A callback raises this to end the run early. The model is evaluated and exported, as after the last step."""


def describe(error: Exception) -> str:
    """An error as a clause, without the number that Python puts before the system's words."""
    return (getattr(error, "strerror", None) or str(error)).rstrip(".")


def describe_failure(error: BaseException) -> str:
    """As a clause, for other islands and the recording."""
    return (str(error) if isinstance(error, AtollError) else f"{type(error).__name__}: {error}")[:2000].rstrip(". ")
