"""The state of Trainer's loop, apart from the model, the optimizer and the scheduler."""

import dataclasses
import time
from typing import Any

import torch
from transformers import Trainer

from shoal.transformers._callbacks import get_callback_states, load_callback_states

# The attributes of Trainer from which it computes the logged and the final loss.
_COUNTERS = (
    "_total_loss_scalar",
    "_globalstep_last_logged",
    "_initial_global_step",
    "_initial_num_input_tokens_seen",
    "current_flos",
)


class LoopState:
    """The variables of the training loop, for a joining member or a checkpoint.

    Creating it resets those that are attributes of `trainer`.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        vars(trainer).update(dict.fromkeys(_COUNTERS, 0))
        trainer._tr_loss = torch.zeros((), device=trainer.args.device)
        self.start_time = time.time()
        self.has_begun_step = False  # Whether on_step_begin has run for a step not yet applied.

    def get_counters(self) -> dict[str, Any]:
        """Returns what a checkpoint of Trainer lacks."""
        trainer = self._trainer
        return {
            "counters": {name: getattr(trainer, name) for name in _COUNTERS},
            "loss_sum": trainer._tr_loss.item(),
            "elapsed_seconds": time.time() - self.start_time,
            "callbacks": get_callback_states(trainer.callback_handler.callbacks),
        }

    def load_counters(self, state: dict[str, Any]) -> None:
        trainer = self._trainer
        vars(trainer).update(state["counters"])
        trainer._tr_loss.fill_(state["loss_sum"])
        self.start_time = time.time() - state["elapsed_seconds"]
        load_callback_states(trainer.callback_handler.callbacks, state["callbacks"])

    def state_dict(self) -> dict[str, Any]:
        trainer_state = dataclasses.asdict(self._trainer.state)
        del trainer_state["is_world_process_zero"], trainer_state["is_local_process_zero"]
        return self.get_counters() | {
            "trainer_state": trainer_state,
            "control": vars(self._trainer.control),
            "has_begun_step": self.has_begun_step,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.load_counters(state)
        vars(self._trainer.state).update(state["trainer_state"])
        vars(self._trainer.control).update(state["control"])
        self.has_begun_step = state["has_begun_step"]
