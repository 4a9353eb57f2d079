"""A fit on a few images is thousands of tiny operations, which more threads only slow."""

from adapters.episodes.task import Task

FEW_FEATURES = 4_000_000


def is_small(task: Task) -> bool:
    support = task.support
    return len(support) * (1 + support.view_count) * sum(support.taps.values()) <= FEW_FEATURES
