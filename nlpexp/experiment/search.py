"""`nlpexp search`: Optuna picks each run's settings from ranges, and prunes those that lag."""

import logging
import math
import pickle
import secrets
import signal
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from hydra.core.override_parser.types import IntervalSweep, Override, RangeSweep
from hydra.core.utils import setup_globals
from hydra.types import HydraContext
from joblib.externals.loky import BrokenProcessPool, ProcessPoolExecutor
from omegaconf import DictConfig

from nlpexp.analysis.ranking import get_ranking_key
from nlpexp.errors import Interrupted, Pruned, RunError, SettingsError, import_extra
from nlpexp.experiment import logs, summary
from nlpexp.experiment.composition import (
    Composer,
    is_hydra_override,
    parse_override,
    parse_override_values,
)
from nlpexp.experiment.config_groups import GROUPS
from nlpexp.experiment.launch import notify_callbacks, open_hydra_context, run_hydra_job
from nlpexp.experiment.sweep import (
    SweepJob,
    SweepPlanner,
    Watch,
    compose_sweep,
    configure_launcher,
    expand_override,
    log_resume_hint,
    record_stop_signals,
    run_in_pool,
    run_sweep_job,
    stop_workers,
)
from nlpexp.protocols import MonitoredMetric
from nlpexp.runs.directory import Run, RunDirectory, get_override_key
from nlpexp.training.budget import defer_signals
from nlpexp.utils.files import write_bytes
from nlpexp.utils.formatting import format_metrics

log = logging.getLogger(__name__)

optuna: Any = import_extra("optuna", "search", "nlpexp search")
TrialState = optuna.trial.TrialState

STUDY_FILE = "study.log"
BEST_FILE = Path("experiment", "best.yaml")
PRUNING_STAGES = 10  # equal parts of a run, after each of which it may be pruned
MIN_TRIALS_TO_PRUNE = 4  # that must finish before any is pruned
MAX_REPEATED_TRIALS = 30  # consecutive suggestions of settings that were tried
RANDOM_TRIALS = 6  # before the sampler follows the results
IDLE_TIMEOUT_SECONDS = 300  # after which a worker exits, as when the search itself was killed


def run_search(composer: Composer, overrides: Sequence[str], trial_count: int) -> Run:
    """Run trials until the study in `hydra.sweep.dir` has `trial_count`. Return the best run."""
    if trial_count < 1:
        raise SettingsError("--trials should be at least 1.")
    parsed = {
        get_override_key(override): parse_override(override, True, composer)
        for override in overrides
        if not is_hydra_override(override)
    }
    space = {key: _build_distribution(o) for key, o in parsed.items() if o.is_sweep_override()}
    if not space or "seed" in space:
        raise SettingsError(
            "A search needs ranges, and one seed. For example: "
            "optimizer.lr='tag(log,interval(0.0003,0.01))' model.layers=1,2"
        )

    def format_overrides(values: dict[str, Any]) -> list[str]:
        return [
            f"{override.get_key_element()}={_format_value(values[key], space[key])}"
            if key in space
            else str(override.input_line)
            for key, override in parsed.items()
        ]

    config, path = compose_sweep(composer, overrides, "search")
    if (
        config.hydra.sweeper.get("params")
        or config.hydra.runtime.choices["hydra/sweeper"] != "basic"
    ):
        raise SettingsError(
            "A search takes only the ranges that you type, not hydra/sweeper or "
            "hydra.sweeper.params. For those, use train -m."
        )
    launcher, core_count = configure_launcher(config.hydra, trial_count)
    if launcher not in ("basic", "joblib"):
        name = config.hydra.runtime.choices["hydra/launcher"]
        raise SettingsError(
            f"A search runs on one machine, and cannot use hydra/launcher={name}. For parallel "
            "trials, use hydra/launcher=joblib."
        )
    # Check the ends of each range now, and not after some trials.
    extremes = {key: getattr(d, "choices", None) or (d.low, d.high) for key, d in space.items()}
    first = {key: values[0] for key, values in extremes.items()}
    SweepPlanner(composer, config, set(space)).check_jobs(
        [format_overrides(first | {key: value}) for key in space for value in extremes[key]]
    )
    with RunDirectory(path).lock(), open_hydra_context(composer, config) as context:
        notify_callbacks(context, "on_multirun_start", config)
        planner = SweepPlanner(composer, config, set(space))
        with log_resume_hint(["search", f"--trials={trial_count}"], composer, overrides, path):
            study = _open_study(path, sorted(str(each.input_line) for each in parsed.values()))
            for trial in _list_finished(study):  # checks that their data and source are unchanged
                job, _ = planner.check_job(trial.user_attrs["overrides"], trial.number)
                if job.provenance["source_sha256"] and not planner.has_finished(job):
                    raise RunError(
                        f"Your source has changed since the trials in {path} ran, so new ones "
                        "would not compare with them. Put it back, or choose another "
                        "hydra.sweep.dir."
                    )
                if planner.has_finished(job):
                    planner.assign_directory(job)
            worker_count = config.hydra.launcher.get("n_jobs", 1)
            with _open_trial_runner(context, worker_count, core_count) as runner:
                _Scheduler(study, planner, runner, trial_count).run_trials(space, format_overrides)
            if (tried_count := len(_get_tried(study))) < trial_count:
                log.info("\nAfter %d trials, Optuna suggests only those again.", tried_count)
        notify_callbacks(context, "on_multirun_end", config)
        if not _list_finished(study):
            raise RunError(f"Every trial failed. Their logs are in {path}.")
        _write_best(path / BEST_FILE, study.best_trial.user_attrs["overrides"])
        paths = sorted({path / trial.user_attrs["folder"] for trial in _list_finished(study)})
        runs = {each: Run(each, RunDirectory(each).read()[1]) for each in paths}
        summary.log_search_results(
            list(runs.values()), tried_count - len(runs), path / BEST_FILE, composer.config_dir
        )
        return runs[path / study.best_trial.user_attrs["folder"]]


def _build_distribution(override: Override) -> Any:
    sweep, distributions = override.value(), optuna.distributions
    is_log = "log" in getattr(sweep, "tags", ())
    try:
        if isinstance(sweep, IntervalSweep):
            is_integer = isinstance(sweep.start, int) and isinstance(sweep.end, int)
            cls = distributions.IntDistribution if is_integer else distributions.FloatDistribution
            return cls(sweep.start, sweep.end, log=is_log)
        if isinstance(sweep, RangeSweep) and isinstance(values := sweep.range(), range):
            return distributions.IntDistribution(min(values), max(values), is_log, abs(values.step))
    except ValueError as error:
        raise SettingsError(f"Cannot search {override.input_line}: {error}") from None
    choices = [each.partition("=")[2] for each in expand_override(override)]
    return distributions.CategoricalDistribution(choices)


def _format_value(value: Any, distribution: Any) -> str:
    """Round a float to a thousandth of the range, or of itself if finer, to keep names short."""
    if not isinstance(value, float) or not value or distribution.low == distribution.high:
        return str(value)
    scale = min(abs(value), distribution.high - distribution.low)
    rounded = round(value, 2 - math.floor(math.log10(scale)))
    return str(min(max(rounded, distribution.low), distribution.high))


def _open_study(path: Path, overrides: list[str]) -> Any:
    """It always minimizes, since the metric's direction is known only once a task is built."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    journal, file = optuna.storages.journal, str(path / STUDY_FILE)
    study = optuna.create_study(
        storage=journal.JournalStorage(
            journal.JournalFileBackend(file, journal.JournalFileOpenLock(file))
        ),
        study_name="nlpexp",
        load_if_exists=True,
        pruner=optuna.pruners.MedianPruner(MIN_TRIALS_TO_PRUNE, n_warmup_steps=2),
    )
    if study.user_attrs.get("recipe", overrides) != overrides:
        raise RunError(
            f"{path} holds a search with other settings: {' '.join(study.user_attrs['recipe'])}\n"
            "Give the same ones to resume it, or choose another hydra.sweep.dir."
        )
    study.set_user_attr("recipe", overrides)
    # constant_liar steers it away from trials that are still running. Optuna 4 warns of the option.
    with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
        study.sampler = optuna.samplers.TPESampler(
            seed=len(study.trials), n_startup_trials=RANDOM_TRIALS, constant_liar=True
        )
    for trial in study.get_trials(states=[TrialState.RUNNING]):  # it was interrupted
        study.tell(trial.number, state=TrialState.FAIL)
        study.enqueue_trial(trial.params)
    return study


def _get_tried(study: Any) -> dict[str, Any]:
    """Return a trial for each of the settings that have run to an end, by directory name."""
    ended = (trial for trial in study.get_trials(deepcopy=False) if trial.state.is_finished())
    return {trial.user_attrs["folder"]: trial for trial in ended if "folder" in trial.user_attrs}


def _list_finished(study: Any) -> list[Any]:
    return study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])


class _TrialRunner(NamedTuple):
    # The future gives the run, or None if a signal stopped it, or raises `Pruned`.
    submit: Callable[[DictConfig, SweepJob, Watch], Future[Run | None]]
    worker_count: int
    signals: list[int]  # received so far; once there is one, no more trials should start


@contextmanager
def _open_trial_runner(
    context: HydraContext, worker_count: int, core_count: int | None
) -> Iterator[_TrialRunner]:
    """Yield a runner. After a signal, the exit waits for checkpoints and raises `Interrupted`."""

    def run_inline(config: DictConfig, job: SweepJob, watch: Watch) -> Future[Run | None]:
        def train() -> Run:
            with logs.follow_hydra_logging(config.hydra):
                return run_sweep_job(job, watch=watch)

        future: Future[Run | None] = Future()
        try:
            future.set_result(run_hydra_job(context, config, train)[1]())
        except Pruned as error:
            future.set_exception(error)
        return future

    if worker_count == 1:
        yield _TrialRunner(run_inline, 1, [])
        return

    launch_id = secrets.token_hex()
    pool = ProcessPoolExecutor(
        worker_count,
        timeout=IDLE_TIMEOUT_SECONDS,
        initializer=record_stop_signals,
        initargs=(launch_id,),
    )

    def submit(config: DictConfig, job: SweepJob, watch: Watch) -> Future[Run | None]:
        # Pickled here, since the pool would do it on a thread while the study changes.
        pickled = pickle.dumps((context, config, job, watch))
        future = pool.submit(_run_pickled_trial, pickled, core_count, launch_id)
        if signals:  # it may have come before the workers existed
            stop_workers()
        return future

    with defer_signals(stop_workers) as signals:
        try:
            yield _TrialRunner(submit, worker_count, signals)
        except BrokenProcessPool:
            if not signals:  # which can end a worker that is still starting
                raise RunError(
                    "A worker process was killed, perhaps for lack of memory. Run the same command "
                    "with the same hydra.sweep.dir to resume, with a lower hydra.launcher.n_jobs "
                    "if need be."
                ) from None
        except KeyboardInterrupt:  # a second Ctrl-C
            pool.shutdown(kill_workers=True)
            raise
        except Exception:
            stop_workers()
            raise
        finally:
            pool.shutdown()
    if signals:
        raise Interrupted(signals)


def _run_pickled_trial(pickled: bytes, core_count: int | None, launch_id: str) -> Run | None:
    setup_globals()
    context, config, job, watch = pickle.loads(pickled)
    return run_hydra_job(context, config, lambda: run_in_pool(job, core_count, launch_id, watch))[
        1
    ]()


class _RunningTrial(NamedTuple):
    trial: Any
    name: str  # of its run directory
    title: str


class _Scheduler:
    """Keeps the runner's workers busy. It alone starts and ends trials, so none runs twice."""

    def __init__(
        self, study: Any, planner: SweepPlanner, runner: _TrialRunner, trial_count: int
    ) -> None:
        self.study, self.planner, self.runner, self.trial_count = (
            study,
            planner,
            runner,
            trial_count,
        )
        self.running: dict[Future[Run | None], _RunningTrial] = {}

    def run_trials(
        self, space: dict[str, Any], format_overrides: Callable[[dict[str, Any]], list[str]]
    ) -> None:
        """Run until there are `trial_count` trials, only repeats are left, or a signal comes."""
        while True:
            repeat_count = 0
            while self._has_capacity() and repeat_count < MAX_REPEATED_TRIALS:
                started_count, trial = self._count_started(), self.study.ask(space)
                self._start_trial(trial, format_overrides(trial.params))
                repeat_count = repeat_count + 1 if self._count_started() == started_count else 0
            if not self.running:
                return
            for future in wait(self.running, return_when=FIRST_COMPLETED).done:
                self._record_result(self.running.pop(future), future)

    def _count_started(self) -> int:
        return len(_get_tried(self.study)) + len(self.running)

    def _has_capacity(self) -> bool:
        return (
            not self.runner.signals
            and len(self.running) < self.runner.worker_count
            and self._count_started() < self.trial_count
        )

    def _start_trial(self, trial: Any, overrides: list[str]) -> None:
        title, planner = f"Trial {self._count_started() + 1} of {self.trial_count}", self.planner
        try:
            job = planner.assign_directory(planner.check_job(overrides, trial.number)[0])
        except SettingsError as error:  # each value is valid, but not this combination
            log.error("\n%s: %s", title, error)
            self._end_trial(trial, " ".join(overrides), TrialState.FAIL)
            return
        trial.set_user_attr("overrides", job.provenance["overrides"])
        name = job.path.relative_to(planner.path).as_posix()
        if same := _get_tried(self.study).get(name):
            value = same.value if same.state == TrialState.COMPLETE else None
            self._end_trial(trial, name, same.state, value)
        elif any(name == other.name for other in self.running.values()):
            self.study.tell(
                trial, state=TrialState.FAIL
            )  # with no name, it does not count as tried
        else:
            if self.runner.worker_count == 1:  # its whole log follows
                log.info("\n%s: %s", title, name)
            config = planner.compose_job(job.overrides, trial.number)
            future = self.runner.submit(config, job, _PruningWatch(trial))
            self.running[future] = _RunningTrial(trial, name, title)

    def _record_result(self, running: _RunningTrial, future: Future[Run | None]) -> None:
        """A trial that a signal stopped stays running in the study, so that a resume queues it."""
        trial, name, title = running
        try:
            run = future.result()
        except Pruned:
            log.info("%s: %s: pruned, behind the median of the finished trials.", title, name)
            self._end_trial(trial, name, TrialState.PRUNED)
            return
        if run and run.metrics["status"] == "finished":
            if self.runner.worker_count > 1:
                log.info("%s: %s: valid %s", title, name, format_metrics(run.metrics["valid"]))
            self._end_trial(trial, name, TrialState.COMPLETE, _get_cost(run, self.study))
            _write_best(
                self.planner.path / BEST_FILE, self.study.best_trial.user_attrs["overrides"]
            )
        elif run:
            self._end_trial(trial, name, TrialState.FAIL)
        elif not self.runner.signals:  # only its worker got the signal
            signal.raise_signal(signal.SIGTERM)

    def _end_trial(self, trial: Any, name: str, state: Any, value: float | None = None) -> None:
        trial.set_user_attr("folder", name)
        self.study.tell(trial, value, state)


class _PruningWatch:
    """A `Watch`. In a worker process, `trial` reads and writes the study's own file."""

    def __init__(self, trial: Any) -> None:
        self.trial = trial
        self.reported_stages: set[int] = set()

    def __call__(self, fraction: float, cost: float) -> None:
        stage = round(PRUNING_STAGES * fraction)
        if stage not in self.reported_stages and stage < PRUNING_STAGES:
            self.reported_stages.add(stage)
            self.trial.report(cost, stage)
            if self.trial.should_prune():
                raise Pruned


def _get_cost(run: Run, study: Any) -> float:
    key, monitor = list(get_ranking_key(run.metrics)), MonitoredMetric(**run.metrics["goal"])
    if "folds" in (data := run.metrics["data"]):  # their ranking key is the same for every fold
        key.append(data["splits"]["valid"]["sha256"])
    if study.user_attrs.get("scale", key) != key or monitor.metric not in run.metrics["valid"]:
        raise RunError(
            f"The {monitor.metric} of {run.path} does not compare with the other trials'. A search "
            "cannot vary the task or the validation data, nor a language model's vocabulary."
        )
    study.set_user_attr("scale", key)
    return monitor.get_cost(run.metrics["valid"])


def _write_best(path: Path, overrides: list[str]) -> None:
    """Write `overrides`, the fixed ones too, as an experiment file."""
    values = parse_override_values(overrides)
    base = values.pop("experiment", None)
    if base == path.stem:  # a file cannot extend itself
        raise SettingsError(f"Rename experiment={base}: the result of this search takes that name.")
    choices = [{f"override /{group}": values.pop(group)} for group in GROUPS if group in values]
    content: dict[str, Any] = {"defaults": [*filter(None, [base]), *choices, "_self_"]}
    for key, value in values.items():
        *sections, name = key.split(".")
        node = content
        for section in sections:
            node = node.setdefault(section, {})
        node[name] = value
    text = yaml.safe_dump(content, sort_keys=False, allow_unicode=True)
    write_bytes(path, f"# @package _global_\n# the best settings of a search\n{text}".encode())
