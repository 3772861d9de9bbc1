"""Makes what `training_step` logs that of the global batch.

While a member runs its batches, calls of `self.log` and updates of torchmetrics are only recorded.
Once the step is committed, every member applies the records of all members. A discarded step
therefore leaves no trace, and all members have the same metrics.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultCollection
from lightning.pytorch.utilities import move_data_to_device
from lightning.pytorch.utilities.data import extract_batch_size
from torchmetrics import Metric
from torchmetrics.wrappers.abstract import WrapperMetric

type _States = dict[str, Any]

_LOG_OPTIONS = (
    "prog_bar",
    "logger",
    "on_step",
    "on_epoch",
    "enable_graph",
    "add_dataloader_idx",
    "metric_attribute",
)


class LogCall(NamedTuple):
    hook_name: str
    name: str
    value: float | None
    """None if a torchmetrics object was logged."""
    weight: float
    """The batch size, if the value is averaged over the epoch."""
    reduction: str
    options: dict[str, Any]


class BatchRecord(NamedTuple):
    """What one batch has logged."""

    fraction: float
    """Its fraction of the global batch."""
    calls: list[LogCall]
    metrics: dict[str, tuple[_States, Any]]
    """The states and the last `forward` result of each updated metric, as if it had been reset."""


class _Recorder(_ResultCollection):
    def __init__(self, batch: Any) -> None:
        super().__init__(training=True)
        self.batch = batch
        self.calls: list[tuple[LogCall, Any]] = []

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def log(self, hook_name: str, name: str, value: Any, **options: Any) -> None:
        function = options["reduce_fx"]
        reduction = getattr(function, "__name__", function).lower().replace("avg", "mean")
        is_tensor = isinstance(value, torch.Tensor)
        weight = options["batch_size"]
        if weight is None and is_tensor and options["on_epoch"] and reduction == "mean":
            weight = extract_batch_size(self.batch)
        kept_options = {key: options[key] for key in _LOG_OPTIONS}
        call = LogCall(hook_name, name, None, float(weight or 0), reduction, kept_options)
        self.calls.append((call, value.detach() if is_tensor else None))


def _find_mergeable_metrics(module: LightningModule) -> dict[str, Metric]:
    wrapped = {
        child
        for wrapper in module.modules()
        if isinstance(wrapper, WrapperMetric)
        for child in wrapper.modules()
    }
    return {
        name: metric
        for name, metric in module.named_modules()
        if isinstance(metric, Metric)
        and metric not in wrapped
        and all(
            metric._reductions[key] is not None or isinstance(default, list)
            for key, default in metric._defaults.items()
        )
    }


def _get_states(metric: Metric) -> _States:
    return {key: getattr(metric, key) for key in (*metric._defaults, "_update_count")}


def _set_states(metric: Metric, states: _States) -> None:
    for key, value in states.items():
        setattr(metric, key, value)
    metric._computed = None


class TrainingMetrics:
    def __init__(self, module: LightningModule) -> None:
        self._module = module
        self._loop = module.trainer.fit_loop.epoch_loop
        self._metrics = _find_mergeable_metrics(module)

    @contextlib.contextmanager
    def record_batch(self, batch: Any, fraction: float) -> Iterator[BatchRecord]:
        """Yields a record, which is complete after the block."""
        record = BatchRecord(fraction, [], {})
        saved_states = {name: _get_states(metric) for name, metric in self._metrics.items()}
        for metric in self._metrics.values():
            empty_states: _States = {
                key: [] if isinstance(default, list) else default.to(metric.device, copy=True)
                for key, default in metric._defaults.items()
            }
            _set_states(metric, empty_states | {"_update_count": 0, "_forward_cache": None})
        recorder = _Recorder(batch)
        results, self._loop._results = self._loop._results, recorder
        try:
            yield record
        finally:
            self._loop._results = results
            for name, metric in self._metrics.items():
                if metric._update_count:
                    update = _get_states(metric), metric._forward_cache
                    record.metrics[name] = move_data_to_device(update, "cpu")
                _set_states(metric, saved_states[name])
        record.calls.extend(
            call if value is None else call._replace(value=value.item())
            for call, value in recorder.calls
        )

    def apply_records(self, records: Sequence[BatchRecord]) -> None:
        """Logs the records of one global batch."""
        for name, metric in self._metrics.items():
            updates = [(r.fraction, *r.metrics[name]) for r in records if name in r.metrics]
            if updates:
                _merge_metric(metric, move_data_to_device(updates, metric.device))
        calls: dict[tuple[str, str], list[tuple[float, LogCall]]] = {}
        for record in records:
            for call in record.calls:
                calls.setdefault((call.hook_name, call.name), []).append((record.fraction, call))
        for weighted_calls in calls.values():
            self._log_call(_merge_calls(weighted_calls))

    def _log_call(self, call: LogCall) -> None:
        module = self._module
        value: Any
        if call.value is None:
            value = module.get_submodule(call.options["metric_attribute"])
        else:
            value = torch.tensor(call.value, device=module.device)
        self._loop._results.log(
            call.hook_name,
            call.name,
            value,
            reduce_fx=call.reduction,
            batch_size=call.weight or 1,
            sync_dist_fn=module.trainer.strategy.reduce,
            **call.options,
        )

    def state_dict(self) -> dict[str, Any]:
        """Returns the sums of the current epoch."""
        results = []
        for result in self._loop._results.values():
            meta = result.meta
            options = {key: getattr(meta, key) for key in _LOG_OPTIONS}
            options |= {"sync_dist": meta.sync.should, "rank_zero_only": meta.sync.rank_zero_only}
            value = 0.0 if result.is_tensor else None
            call = LogCall(meta.fx, meta.name, value, 0, meta.reduce_fx.__name__, options)
            sums = _get_states(result) if result.is_tensor else {}
            results.append((tuple(call), sums | {"has_reset": result.has_reset}))
        metrics = {name: _get_states(metric) for name, metric in self._metrics.items()}
        return {"results": results, "metrics": metrics}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = move_data_to_device(state, self._module.device)
        for name, states in state["metrics"].items():
            _set_states(self._metrics[name], states)
        results = self._loop._results
        results.clear()
        for fields, sums in state["results"]:
            self._log_call(LogCall(*fields))
            _set_states(next(reversed(results.values())), sums | {"_forward_cache": None})


def _merge_calls(weighted_calls: Sequence[tuple[float, LogCall]]) -> LogCall:
    """Combines the calls for one name, each paired with its batch's fraction."""
    first_call = weighted_calls[0][1]
    pairs = [
        (c.weight or fraction, c.value) for fraction, c in weighted_calls if c.value is not None
    ]
    if not pairs:
        return first_call
    weights, values = zip(*pairs, strict=True)
    if first_call.reduction == "mean":
        value = sum(weight * value for weight, value in pairs) / sum(weights)
    elif first_call.reduction == "sum":
        value = sum(values)
    else:
        value = max(values) if first_call.reduction == "max" else min(values)
    return first_call._replace(value=value, weight=sum(call.weight for _, call in weighted_calls))


def _merge_metric(metric: Metric, updates: Sequence[tuple[float, _States, Any]]) -> None:
    """Adds each (fraction, states, result of `forward`) to `metric`."""
    for _fraction, states, _result in updates:
        previous_states = _get_states(metric)
        update_count = previous_states["_update_count"] + states["_update_count"]
        _set_states(metric, states | {"_update_count": update_count})
        metric._reduce_states(previous_states)
    results = [(fraction, r) for fraction, _states, r in updates if isinstance(r, torch.Tensor)]
    if results:
        fraction_sum = sum(fraction for fraction, _result in results)
        metric._forward_cache = sum(result * (f / fraction_sum) for f, result in results)
