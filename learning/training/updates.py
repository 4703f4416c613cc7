"""From a step's gradient to new weights: clipping, penalties, the optimizers, and the bound on norms."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from shardfit.configs.training import ScheduleConfig, TrainingConfig, UpdateConfig
from shardfit.core.errors import InputError, blaming
from shardfit.learning.networks.learner import Learner
from shardfit.learning.runtime.trees import pack_tree, unpack_tree
from shardfit.learning.sync.partitions import views_of
from shardfit.learning.training.context import TrainingContext
from shardfit.learning.training.optimizers import build_segments, optimizer_state, own_optimizer_state, rate_share
from shardfit.learning.training.partitioned import holds_an_optimizer, leaves_other_rows, steps_each_alone

_SCHEDULERS = "schedulers/"
_NO_SCHEDULE = ScheduleConfig()


class Updater:
    """Turns gradients into new weights. A parameter that a step did not reach is left exactly as it is.

    `position` has the number of the next step, and the steps of the whole run.
    """

    def __init__(
        self,
        network: Learner,
        training: TrainingConfig,
        state: Mapping[str, Tensor],
        position: tuple[int, int] = (0, 1),
    ) -> None:
        """Build the module's own optimizers and schedulers, or else the config's, and restore their `state`.

        `position` is the number of the next step, and the number of steps in the whole run.
        """
        next_step, steps = position
        own = network.own_optimizers(steps)
        self.segments = build_segments(network, training, state, own)
        self._schedulers = own.schedulers if own else ()
        self._stepped = own.stepped if own else ()
        stored = unpack_tree(state, self.segments.parameters[0].device, _SCHEDULERS) or ()
        for scheduler, each in zip(self._schedulers, stored, strict=False):
            scheduler.load_state_dict(each)
        self._network = network
        self._training = training
        # A user's optimizer may need sparse gradients, and those of the config need dense ones.
        self._is_own = own is not None
        self._sets_rates = False
        self.last_step = next_step - 1
        self._steps = steps
        self._pull = 0.0
        self._anchors = dict[Tensor, Tensor]()

    def pull_towards(self, weights: Tensor, strength: float) -> None:
        """From now on, add to each gradient `strength` times the parameter's distance from these flat weights."""
        parameters = self.segments.parameters
        self._pull = strength
        self._anchors = dict(zip(parameters, views_of(weights.to(parameters[0].device), parameters), strict=True))

    @property
    def clips_norm(self) -> bool:
        return bool(self._training.clip_norm)

    def apply(self, context: TrainingContext, epochs_done: float) -> None:
        """Take a whole step on the gradients that the parameters have."""
        gradients = self.clipped_values()
        norm = nn.utils.get_total_norm(list(gradients.values())) if self.clips_norm and gradients else None
        self.step(context, epochs_done, gradients, norm)
        self.finish()

    @torch.no_grad()
    def clipped_values(self) -> dict[int, Tensor]:
        """Clip the values of each gradient in place, and return them by the position of their parameter."""
        gradients = {
            position: self._gradient_values(parameter)
            for position, parameter in enumerate(self.segments.parameters)
            if parameter.grad is not None
        }
        if limit := self._training.clip_value:
            for gradient in gradients.values():
                gradient.clamp_(-limit, limit)
        return gradients

    @torch.no_grad()
    def step(
        self, context: TrainingContext, epochs_done: float, gradients: Mapping[int, Tensor], norm: Tensor | None
    ) -> None:
        """Clip by norm, add the penalties, set the learning rates, step the optimizers, and bound the weights' norms.

        `gradients` are what `clipped_values` returned. `norm` is that of the step's whole gradient, or None for no
        clipping.
        """
        training = self._training
        reached = {self.segments.parameters[position]: gradient for position, gradient in gradients.items()}
        if training.clip_norm and norm is not None:
            scale = (training.clip_norm / norm).clamp_max(1)
            for gradient in reached.values():
                gradient.mul_(scale)
        for parameter, gradient in reached.items():
            self._penalize(parameter, gradient)
        self._sets_rates = self._set_rates(epochs_done)
        with self._at_the_rate_of_an_update(epochs_done):
            context.update(self.segments)
        if training.max_norm:
            for weights in filter(_is_weight, reached):
                weights.renorm_(2, 0, training.max_norm)

    @torch.no_grad()
    def finish(self) -> None:
        """End a step, once all weights are new: step the schedulers, and call the network's `after_step`.

        Raise if that sets a learning rate which something else sets too.
        """
        self.last_step += 1
        for scheduler in self._stepped:
            with blaming(f"The module's {type(scheduler).__name__} failed", "Give it as many steps as the run has"):
                scheduler.step()
        rates = self._rates()
        self._network.after_step(self.last_step)
        if (self._sets_rates or self._stepped) and rates != self._rates():
            raise _two_schedules("The module's after_step sets the learning rate")

    def can_be_partitioned(self) -> bool:
        """Tell whether several updaters, each with some of the gradients, together take the step of one with all.

        The config's optimizers always do. A module's own do only if they step each parameter independently, and the
        module keeps none in an attribute.
        """
        if not self._is_own:
            return True
        return all(map(steps_each_alone, self.segments.optimizers)) and not holds_an_optimizer(self._network)

    def steps_only_reached_rows(self, position: int) -> bool:
        """Tell whether a sparse gradient leaves the other rows of this parameter, and of its state, as they are.

        Only a module's own optimizer can, since the config's get dense gradients. `max_norm` may rescale any row.
        """
        if not self._is_own or self._training.max_norm:
            return False
        return leaves_other_rows(self.segments, self.segments.parameters[position])

    def keep_only(self, positions: Collection[int]) -> None:
        """Drop the optimizers' state for every parameter whose position is not among these."""
        for position, parameter in enumerate(self.segments.parameters):
            if position not in positions:
                for optimizer in self.segments.optimizers:
                    optimizer.state.pop(parameter, None)

    def state(self) -> dict[str, Tensor]:
        """Pack the state of the optimizers and schedulers as named tensors."""
        if not self._is_own:
            return optimizer_state(self.segments)
        state = own_optimizer_state(self.segments)
        if self._schedulers:
            with blaming("The state of the module's scheduler cannot be stored", "Keep only plain values in it"):
                state |= pack_tree([each.state_dict() for each in self._schedulers], _SCHEDULERS)
        return state

    def _set_rates(self, epochs_done: float) -> bool:
        """Set the learning rates by the module's `rate` or the config's schedule. Return False if neither applies."""
        own_rate = self._network.own_rate(self.last_step + 1, self._steps)
        if self._is_own and own_rate is None and self._training.schedule == _NO_SCHEDULE:
            return False
        if self._schedulers:
            raise _two_schedules("The module's scheduler sets the learning rate")
        share = rate_share(self._training, epochs_done) if own_rate is None else own_rate
        for group in self.segments.groups():
            # Some optimizers find their own rate.
            if group["base_rate"] is not None:
                group["lr"] = group["base_rate"] * share * group["rate_scale"]
        return True

    def _rates(self) -> list[object]:
        """List the learning rates of the module's own optimizers. Its code cannot reach those of the config's."""
        if not self._is_own:
            return []
        return [group.get("lr") for group in self.segments.groups()]

    def _gradient_values(self, parameter: Tensor) -> Tensor:
        """Bring a gradient into the form that its optimizer takes, and return its values, to change in place."""
        gradient = parameter.grad
        assert gradient is not None
        if not gradient.is_sparse:
            return gradient
        if self._is_own:
            parameter.grad = gradient.coalesce()
            return parameter.grad.values()
        parameter.grad = gradient.to_dense()
        return parameter.grad

    @contextmanager
    def _at_the_rate_of_an_update(self, epochs_done: float) -> Iterator[None]:
        """Scale every learning rate during the block, if this run is an incremental update of a trained model.

        The factor falls from `rate_factor` to 0 over the run. It applies whatever has set the rates.
        """
        training = self._training
        if not isinstance(training, UpdateConfig):
            yield
            return
        groups = [group for group in self.segments.groups() if group.get("lr")]
        rates = [group["lr"] for group in groups]
        for group in groups:
            group["lr"] = group["lr"] * training.rate_factor * (1 - epochs_done / training.max_epochs)
        yield
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate

    def _penalize(self, parameter: Tensor, gradient: Tensor) -> None:
        """Add the l1 and l2 penalties to a gradient in place, and any pull towards the weights from `pull_towards`.

        Biases and gains get no l1 or l2. For a sparse gradient, `gradient` is its values, and only those rows count.
        """
        if self._pull:
            gradient.add_(_at_gradient_rows(parameter - self._anchors[parameter], parameter), alpha=self._pull)
        if self._training.l1 and _is_weight(parameter):
            gradient.add_(_at_gradient_rows(parameter, parameter).sign(), alpha=self._training.l1)
        if self._training.l2 and _is_weight(parameter):
            gradient.add_(_at_gradient_rows(parameter, parameter), alpha=self._training.l2)


def _two_schedules(fault: str) -> InputError:
    """Make the error for a learning rate that two things set. `fault` names one of them."""
    return InputError(
        f"{fault}, but so does its rate method, training.schedule or a scheduler that optimizer returns. Keep one."
    )


def _at_gradient_rows(values: Tensor, parameter: Tensor) -> Tensor:
    """Select those of `values` for which the parameter's sparse gradient has entries, or all if it is dense."""
    gradient = parameter.grad
    return values.sparse_mask(gradient).values() if gradient is not None and gradient.is_sparse else values


def _is_weight(parameter: Tensor) -> bool:
    """Tell a weight from a bias or a normalising layer's gain, which have one dimension."""
    return parameter.ndim > 1
