"""A loop of steps that goes on while ranks die and join."""

from collections.abc import Iterator, Mapping
from types import TracebackType
from typing import Any

from allfold._errors import InvalidArgumentError, LeftError, LostError
from allfold._native import Communicator, Steps
from allfold._state import State


class Elastic:
    """A job whose steps go on while ranks die, return and join.

    It joins the job if that is running, and otherwise starts it. `state` names arrays, which are filled
    in place, and objects with `state_dict` and `load_state_dict`. With fewer than `min_ranks`, by default
    a majority of the first ranks, the job waits for newcomers. `settings` are `Communicator`'s keywords.
    """

    def __init__(self, state: Mapping[str, Any], min_ranks: int | None = None, **settings: Any) -> None:
        self._state = State(state)
        Steps.check(min_ranks)
        self._world = Communicator(**settings, growable=True)
        self._steps = Steps(self._world, min_ranks)

    @property
    def world(self) -> Communicator:
        """The job's members as of the last step. Any step may have others, and other numbers for them."""
        return self._world

    def steps(self, count: int) -> Iterator["Step"]:
        """Yield steps until the job has done `count` of them. Take each with `with step as world:`.

        Between steps it regroups after a loss, admits newcomers, and fills the state with that of
        whoever got furthest. At the start of a job, that is rank 0's.
        """
        while (number := self._next(count)) is not None:
            step = Step(self, number)
            yield step
            if not step._has_ended:
                raise InvalidArgumentError(f"step {number} was not taken: use `with step as world:`")

    def close(self) -> None:
        """Leave the job. Exit does it too."""
        self._world.close()

    def _next(self, count: int) -> int | None:
        try:
            while isinstance(found := self._steps.next(self._world, self._state, count), Communicator):
                last, self._world = self._world, found
                last.close()
        except BaseException as error:
            self._leave(error)
            raise
        return found

    def _end(self, error: BaseException | None) -> bool:
        """End the current step, and tell whether the job goes on."""
        lost = list(error.ranks) if isinstance(error, LostError | LeftError) else None
        if (error is None or lost is not None) and self._steps.end(self._world, lost):
            return True
        self._leave(error)
        return False

    def _leave(self, error: BaseException | None) -> None:
        """Leave at once, since the others would wait for this rank while it handles `error`."""
        self._world.__exit__(None, error, None)


class Step:
    """One try at a step. Change the state only after its last call.

    Its `with` block gives the members' communicator, and swallows the error of a lost rank. Any other
    exception takes this rank out of the job.
    """

    def __init__(self, job: Elastic, number: int) -> None:
        self.number = number
        """How many steps the job has done before this one."""
        self._job = job
        self._has_ended = False

    def __enter__(self) -> Communicator:
        if self._has_ended:
            raise InvalidArgumentError(f"step {self.number} has been taken already")
        return self._job.world

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> bool:
        self._has_ended = True
        return self._job._end(error)
