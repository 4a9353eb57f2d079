"""From a cache to the task that a method is fitted on: labels, draws and features."""
