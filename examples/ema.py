"""A callback: an exponential moving average of the weights, reported as the selection `ema`.

dgproto train --plugin ema.py --hparams '{"ema": true, "ema_decay": 0.98}'
"""

import dgproto_algo as dg


@dg.register_callback
class EMA(dg.Callback):
    defaults = {"ema_decay": 0.99}

    def on_start(self):
        self.live = {name: p.detach() for name, p in self.model.named_parameters()}
        self.average = {name: p.clone() for name, p in self.live.items()}

    def in_step(self):
        for name, average in self.average.items():
            average.lerp_(self.live[name], 1 - self.hparams["ema_decay"])

    def choice(self):
        return dg.Choice(self.average, refresh_batch_norm=True)

    def state_dict(self):
        return self.average

    def load_state_dict(self, state):
        self.average = state
