"""Ranks that share one piece of work."""

from torch import Tensor

from latentserve.errors import ConfigError


class Group:
    """A group of one, in which every collective is the identity."""

    rank = 0
    size = 1

    def share(self, count: int, what: str) -> range:
        """This rank's part of `count` things."""
        if count % self.size:
            raise ConfigError(f"The model's {count} {what} cannot be split among {self.size} ranks.")
        each = count // self.size
        return range(self.rank * each, (self.rank + 1) * each)

    def on_first(self, term: Tensor) -> Tensor | None:
        """A term that must enter an `all_reduce` once, such as the residual."""
        return term if self.rank == 0 else None

    def all_reduce(self, x: Tensor) -> Tensor:
        return x
