"""Optimizing a model, and the keywords that every job which does so takes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any, NamedTuple

from gir.api.loading import use_checkpoint
from gir.io import formats
from gir.ir.model import Model
from gir.options import Options
from gir.passes.manager.pipeline import Entry, Hook, Pipeline, Report
from gir.passes.standard import OPTIMIZE
from gir.rewrite.trace import Trace


class Job(NamedTuple):
    """The keywords of `optimize`, checked."""

    options: Options = Options()
    passes: Pipeline | None = None  # In place of the usual ones.
    trace: Trace | None = None
    after_each: Hook | None = None

    @staticmethod
    def of(passes: Any = None, trace: Trace | None = None, after_each: Hook | None = None, **options: Any) -> Job:
        return Job(Options.of(options), None if passes is None else Pipeline(passes), trace, after_each)

    def asking(self, options: Options) -> Job:
        return self._replace(options=options)

    def run(self, model: Model, usual: Pipeline = OPTIMIZE, keeps_model: bool = False) -> Report:
        """Unless it `keeps_model`, a refusal may leave that half changed."""
        use_checkpoint(model, self.options.checkpoint)
        pipeline = usual if self.passes is None else self.passes
        run = pipeline.run if keeps_model else pipeline.use_up
        is_lowered = self.options.opset is not None and self.options.opset < model.opsets.get("", 0)
        with model.transaction() if keeps_model and is_lowered else contextlib.nullcontext():
            if self.options.opset and is_lowered:
                from gir.api.conversion.schema_bodies import spell_out_for

                spell_out_for(model, self.options.opset)
            return run(model, self.options._replace(checkpoint=None), self.trace, self.after_each)


def optimize(
    model: Model,
    *,
    passes: Entry | Iterable[Entry] | None = None,
    trace: Trace | None = None,
    after_each: Hook | None = None,
    **options: Any,
) -> Report:
    """Optimize a model in place. The other keywords are the fields of `Options`, such as `inputs` and `outputs`."""
    return Job.of(passes, trace, after_each, **options).run(model, keeps_model=True)


def optimize_for(model: Model, format: str, job: Job) -> tuple[Model, Report]:
    """Optimize a model for that format, converting it if need be. It uses the given model up."""
    if formats.named(format).dialect == model.dialect.name:
        return model, job.asking(job.options._replace(target_format=format)).run(model)
    from gir.api.conversion.driver import convert_with_report

    return convert_with_report(model, format, job)
