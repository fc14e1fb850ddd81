"""A user's model and callback, importable by the ranks of a distributed run."""

import nlpexp
from nlpexp.models.lstm_lm import LstmLM
from nlpexp.training import distributed


class LoggingLM(LstmLM):
    def loss(self, inputs, targets, state):
        self.log("target_mean", targets.clamp(min=0).sum() / (targets >= 0).sum())
        return super().loss(inputs, targets, state)


class StopOnLastRank(nlpexp.Callback):
    def on_step_end(self, trainer):
        if trainer.step == 3 and distributed.get_rank() == distributed.get_world_size() - 1:
            trainer.stop()
