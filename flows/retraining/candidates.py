"""Training a night's data in more than one way, and letting the dev rows choose."""

from dataclasses import dataclass, replace
from statistics import fmean

from shardfit.flows.runtime.run_page import RunPage
from shardfit.flows.train import complete_run
from shardfit.flows.training.recipe import Recipe
from shardfit.kinds.run_spec import RunSpec
from shardfit.promotion.gate import check_gate
from shardfit.storage.runs.run import Run
from shardfit.tasks.engines import Engine
from shardfit.tasks.jobs.evaluate import evaluate_jobs, pool
from shardfit.tasks.steps import evaluate_step


@dataclass(frozen=True)
class Candidate:
    """A recipe that has been trained, but not refitted."""

    recipe: Recipe
    spec: RunSpec
    run: Run

    @classmethod
    def trained(cls, engine: Engine, page: RunPage, recipe: Recipe) -> "Candidate":
        """Train a recipe, or finish its stored run."""
        recipe.restore(engine)
        spec, run = recipe.find_run()
        recipe.claim(run, spec.data)
        check_gate(recipe.config, spec.schemas)
        with page.showing_progress():
            complete_run(engine, recipe, spec, run, lambda run: None)
        return cls(recipe, spec, run)

    def gain_over(self, other: "Candidate", engine: Engine) -> float:
        """Return the share by which this candidate's dev loss is below the other's, as a weighted mean over the tasks.

        Both have the same dev rows. Where those are weighted by age, this candidate's row weights count for both.
        """
        own = self._dev_losses()
        theirs = other._dev_losses()
        if any(rows.index().weighs_dev_rows for rows in self.recipe.rows.values()):
            theirs = other._losses_on(self.spec, engine)
        gains = [(theirs[task] - loss) / (abs(theirs[task]) or 1) for task, loss in own.items()]
        return fmean(gains, [self.recipe.config.tasks[task].weight for task in own])

    def _dev_losses(self) -> dict[str, float]:
        """Give each task's dev loss at the run's best epoch."""
        best = self.run.epochs[self.run.verdict.best_epoch - 1]
        return {task: metrics["loss"] for task, metrics in best.dev.items()}

    def _losses_on(self, other: RunSpec, engine: Engine) -> dict[str, float]:
        """Give each task's loss for this candidate's best epoch on the dev rows of another run.

        Those are the same rows, but weighted in the other run's way.
        """
        start = self.run.start
        spec = replace(self.spec, data=other.data, size=start.size, constants=start.constants)
        epoch = self.run.verdict.best_epoch
        jobs = evaluate_jobs(spec, epoch, self.run.checkpoint_of(epoch), "dev")
        tallies = pool(jobs, evaluate_step.fan_out(engine, jobs))
        return {task: tally.metrics()["loss"] for task, tally in tallies.items()}
