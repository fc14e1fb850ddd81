"""The trainer, its callbacks, learners, optimizers and schedules."""
