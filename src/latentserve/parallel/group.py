"""Ranks that share one piece of work."""

from torch import Tensor

from latentserve.errors import ConfigError


class Group:
    """By default a group of one, in which every collective is the identity.

    With a larger size it stands in for a real group, so that a rank's weights can be checked and counted.
    """

    symmetric_bytes = 0  # all-reduces of up to this size go over symmetric memory

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size = rank, size

    def share(self, count: int, what: str) -> range:
        """This rank's part of `count` things."""
        if count % self.size:
            raise ConfigError(f"The model's {count} {what} cannot be split among {self.size} ranks.")
        each = count // self.size
        return range(self.rank * each, (self.rank + 1) * each)

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum over the ranks, the same on each. It may overwrite x."""
        return x

    def all_reduce_add(self, x: Tensor, residual: Tensor) -> Tensor:
        """That sum, plus a tensor that all ranks have."""
        return self.all_reduce(x).add_(residual)

    def gather_rows(self, x: Tensor) -> Tensor:
        """Every rank's [rows, columns], one below the other."""
        return x

    def gather_columns(self, x: Tensor) -> Tensor:
        """Every rank's [rows, columns], side by side."""
        return x

    def broadcast(self, x: Tensor) -> Tensor:
        """The first rank's x, which overwrites that of the others."""
        return x

    def all_to_all(self, x: Tensor, sent: list[int] | None = None, received: list[int] | None = None) -> Tensor:
        """Send each rank its run of x's rows, and return the runs that arrive. Without counts, all runs are equal."""
        return x
