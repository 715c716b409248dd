"""The process of a tuned run, which has the kernels, the memory pool, TF32 and the threads."""

from autotrainer import _core
from autotrainer._base import _compat
from autotrainer._base._native import native
from autotrainer._speed._live._context import Context


class TunedProcess:
    def __init__(self, context: Context) -> None:
        self._context = context
        traits = native.inspect([], context.device)
        traits.image_weights = traits.dropout = True  # The calls themselves will tell.
        self._stock = self._applied = native.current_backend()
        self.site = context.add_site(_core.SiteKind.process, "the process", "process", traits)
        self.is_checked = True
        self._times_kernels = self.has_paused = self._is_on_trial = False
        context.on_pause = self._pause

    def follow_orders(self) -> None:
        orders = self._context.run.orders(self.site)
        self.is_checked, self._times_kernels = orders.check is None, bool(orders.timed_kernels)
        self.has_paused, self._is_on_trial = False, orders.is_on_trial
        self._apply(orders.settings, orders.timed_kernels)

    def before_decision(self) -> None:
        """Tell the core what the step that is ending has shown."""
        if self._times_kernels:
            self._context.run.add_calls(native.take_call_timings())
        if _compat.count_compiled_graphs():
            why = "torch.compile would compile again for another number of threads"
            self._context.run.hold(self.site, "threads", why)

    def _pause(self) -> None:
        """A number of threads that is only on trial must not slow the script's other work."""
        if self._is_on_trial and self._applied.threads != self._stock.threads:
            settings = self._context.run.orders(self.site).settings
            settings.threads, self.has_paused = self._stock.threads, True
            self._apply(settings, set())

    def _apply(self, settings: _core.Settings, timed: set[str]) -> None:
        context, kernels = self._context, native.Kernels(settings, False, timed)
        if context.scope is None:
            kernels.serve_everywhere()
        else:
            context.kernels = kernels or None
        before, self._applied = self._applied, settings
        for key in native.switch_backend(before, settings):
            context.run.give_up(self.site, key, _core.TrialError.skipped("the script has set it"))

    def restore(self) -> None:
        self._apply(self._stock, set())
        native.take_call_timings()
