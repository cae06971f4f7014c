"""Decides whether a backward pass, a norm or a sum may skip its handshakes.

`shard(model, same_paths=True)` is the user's promise that all ranks take one path through that model's calls.
"""


class PathPromises:
    """A backward pass, a norm or a sum belongs to no one function, and ranks may differ in which calls it concerns.

    So it skips handshakes only if every call that it could concern has promised. Calls are collective, so all ranks
    come to the same answer.
    """

    def __init__(self) -> None:
        self.covers_gradients = True  # Every differentiable call of this step promised.
        self._covers_latest_call = False
        self._is_step_over = True

    @property
    def covers_other_work(self) -> bool:
        """For a collective between calls, which may be about the latest call's results or about the gradients."""
        return self._covers_latest_call and self.covers_gradients

    def note_call(self, is_promised: bool, is_differentiable: bool) -> None:
        self._covers_latest_call = is_promised
        if is_differentiable:
            self.covers_gradients = is_promised and (self._is_step_over or self.covers_gradients)
            self._is_step_over = False

    def note_backward(self) -> None:
        """The next differentiable call begins another step."""
        self._is_step_over = True
