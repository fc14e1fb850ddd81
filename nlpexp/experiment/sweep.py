"""`--multirun`: a resumable grid sweeper, and the task function that any launcher can run."""

import io
import json
import logging
import multiprocessing
import os
import secrets
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import chdir, contextmanager, nullcontext, redirect_stderr, suppress
from dataclasses import dataclass, field
from itertools import chain, count, product
from pathlib import Path
from typing import Any, NamedTuple, cast

from filelock import FileLock, Timeout
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Override
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus, simple_stdout_log_config
from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext, RunMode, TaskFunction
from omegaconf import DictConfig, OmegaConf

from nlpexp.errors import Interrupted, NlpexpError, Pruned, RunError, SettingsError, import_extra
from nlpexp.experiment import logs, summary
from nlpexp.experiment.composition import (
    Composer,
    check_new_run,
    compose_run,
    drop_inapplicable,
    escape_interpolations,
    get_setting,
    is_hydra_override,
    parse_override,
    quote_literal,
    quote_value,
    record_overrides,
)
from nlpexp.experiment.launch import (
    get_objective,
    import_run_experiment,
    notify_callbacks,
    open_hydra_context,
)
from nlpexp.experiment.schema import (
    Config,
    Plan,
    build_provenance,
    check_config,
    check_source,
    get_git_commits,
    get_job_key,
    hash_data_files,
    restore_automatic_precision,
)
from nlpexp.runs.directory import (
    Run,
    RunDirectory,
    flatten_config,
    get_override_key,
    make_timestamped_path,
    sanitize_filename,
)
from nlpexp.runs.migration import is_same_job
from nlpexp.settings import InapplicableError
from nlpexp.training.budget import defer_signals
from nlpexp.utils.formatting import format_metrics
from nlpexp.utils.threads import get_thread_count

log = logging.getLogger(__name__)

Watch = Callable[[float, float], None]  # receives the fraction of the run and its best cost

# Each launcher's plugin, and the extra that installs it.
LAUNCHER_EXTRAS = {
    "joblib": ("hydra_plugins.hydra_joblib_launcher", "parallel"),
    "submitit_local": ("hydra_plugins.hydra_submitit_launcher", "slurm"),
    "submitit_slurm": ("hydra_plugins.hydra_submitit_launcher", "slurm"),
}
MAX_SLURM_TIMEOUTS = 50  # requeues of a job for its time limit; Hydra's default is 0
# A job is named after its settings, which may in turn use ${hydra:runtime.output_dir}.
NAME_PLACEHOLDER = "@job_name@"
# What a YAML file's settings become in a job without the vectors that the other jobs have.
WITHOUT_VECTORS = {"embeddings.freeze": "false", "embeddings.corpus": "null"}

_stopped_launches: set[str] = set()  # those that a signal has ended, in a worker process


class SweepJob(NamedTuple):
    """A job as plain values, since a worker process may have to import a user's classes first."""

    path: Path
    overrides: list[str]
    config: Config
    provenance: dict[str, Any]


def run_sweep(composer: Composer, overrides: Sequence[str]) -> list[Run]:
    """Run the sweep that `overrides` describe, and return its runs, failed ones included."""
    config, path = compose_sweep(composer, overrides, "sweep")
    is_grid = config.hydra.sweeper._target_.endswith(".basic_sweeper.BasicSweeper")
    arguments = cast(list[str], OmegaConf.to_container(config.hydra.overrides.task))
    worker = Worker(composer)
    with (
        open_hydra_context(composer, config) as context,
        log_resume_hint(["train", "-m"], composer, overrides, path),
    ):
        notify_callbacks(context, "on_multirun_start", config)
        if is_grid:
            sweeper = GridSweeper()
            sweeper.setup(hydra_context=context, task_function=worker, config=config)
            runs = sweeper.sweep(arguments)
        else:
            runs = _run_sweeper_plugin(context, worker, config, arguments)
        notify_callbacks(context, "on_multirun_end", config)
    summary.log_sweep_results(path, runs)
    return runs


def _run_sweeper_plugin(
    context: HydraContext, worker: "Worker", config: DictConfig, arguments: list[str]
) -> list[Run]:
    hydra = config.hydra
    subdir = _get_raw_subdir(config) or "${hydra.job.num}"
    hydra.overrides.hydra.append(f"hydra.sweep.subdir={quote_value(subdir)}")
    if not (hydra.hydra_logging.get("root") or hydra.verbose or logs.is_quiet()):
        simple_stdout_log_config()  # for the plugin's own report
    with worker.configure(hydra, hydra.sweeper.get("n_jobs")):
        Plugins.instance().instantiate_sweeper(
            hydra_context=context, task_function=worker, config=config
        ).sweep(arguments)
    paths = sorted(Path(hydra.sweep.dir).rglob("metrics.json"))
    return [_read_run(RunDirectory(path.parent), "") for path in paths]


def compose_sweep(
    composer: Composer, overrides: Sequence[str], label: str
) -> tuple[DictConfig, Path]:
    """Return the config that says how the jobs run, and the sweep's directory, not yet created."""
    if "LOCAL_RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise SettingsError("torchrun trains one run. For a sweep, use hydra/launcher=joblib.")
    parsed = [parse_override(override, True, composer) for override in overrides]
    for override in parsed:
        if override.is_sweep_override() and override.is_hydra_override():
            raise SettingsError(
                f"{override.key_or_group} is the same for all jobs. Give one value."
            )
        if override.key_or_group == "hydra/launcher" and override.value() in LAUNCHER_EXTRAS:
            import_extra(*LAUNCHER_EXTRAS[str(override.value())], str(override.input_line))
    first_job = [expand_override(each)[0] for each in parsed if not each.is_interval_sweep()]
    config, _, _ = drop_inapplicable(lambda kept: compose_run(composer, kept), first_job)
    if "hydra.run.dir" in map(get_override_key, overrides):
        raise SettingsError("hydra.run.dir applies to a single run. Give hydra.sweep.dir.")
    record_overrides(config, [str(override.input_line) for override in parsed])
    location = get_setting(config, "hydra.sweep.dir")
    path = Path(location or make_timestamped_path(f"{label}_{secrets.token_hex(2)}"))
    path = path.expanduser().absolute()
    config.hydra.mode, config.hydra.sweep.dir = RunMode.MULTIRUN, escape_interpolations(str(path))
    config.hydra.overrides.hydra.extend(
        ["hydra.mode=MULTIRUN", f"hydra.sweep.dir={quote_literal(str(path))}"]
    )
    return config, path


def _get_raw_subdir(config: DictConfig) -> str:
    return cast(Config, OmegaConf.to_container(config.hydra.sweep))["subdir"]


def expand_override(override: Override) -> list[str]:
    """Return one override for each value that `override` sweeps over."""
    if not override.is_sweep_override():
        return [str(override.input_line)]
    if not override.is_discrete_sweep():
        raise SettingsError(
            f"{override.input_line} needs a list of values, or range(...). Or use nlpexp search."
        )
    if not (values := list(override.sweep_string_iterator())):
        raise SettingsError(f"The sweep is empty: {override.input_line} has no value.")
    return [f"{override.get_key_element()}={value}" for value in values]


@contextmanager
def log_resume_hint(
    command: list[str], composer: Composer, overrides: Sequence[str], path: Path
) -> Iterator[None]:
    """On an interrupt, log the command that resumes the sweep or search in `path`."""
    try:
        yield
    except KeyboardInterrupt:
        kept = [each for each in overrides if get_override_key(each) != "hydra.sweep.dir"]
        location = f"hydra.sweep.dir={path.as_posix()}"
        summary.log_resume_hint([*command, *composer.flags, *kept, location])
        raise


class GridSweeper(Sweeper):
    """Stands in for Hydra's basic sweeper: it also checks, deduplicates and resumes the jobs."""

    config: DictConfig

    def setup(
        self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig
    ) -> None:
        """Keep Hydra's context, the `Worker` and the sweep's `config`."""
        self.context, self.worker, self.config = hydra_context, cast(Worker, task_function), config

    def sweep(self, arguments: list[str]) -> list[Run]:
        """Run every combination of the values in `arguments` and `hydra.sweeper.params`."""
        hydra, composer = self.config.hydra, self.worker.composer
        saved = [f"{key}={values}" for key, values in (hydra.sweeper.params or {}).items()]
        axes = {
            get_override_key(override): expand_override(parse_override(override, True, composer))
            for override in (*saved, *arguments)
        }
        planner = SweepPlanner(composer, self.config, {key for key in axes if axes[key][1:]})
        jobs = planner.plan_jobs(list(product(*axes.values())))
        if finished_count := sum(map(planner.has_finished, jobs)):
            log.info("%d of the %d jobs have finished already.", finished_count, len(jobs))
        pending = [job for job in jobs if not planner.has_finished(job)]
        errors = self._launch(pending) if pending else {}
        return [_read_run(RunDirectory(job.path), errors.get(job.path, ""), job) for job in jobs]

    def _launch(self, jobs: list[SweepJob]) -> dict[Path, str]:
        """Return the errors that the jobs could not record themselves, by directory."""
        path, errors = Path(self.config.hydra.sweep.dir), {}
        path.mkdir(parents=True, exist_ok=True)
        OmegaConf.save(self.config, path / "multirun.yaml")
        self.worker.jobs = {os.path.abspath(job.path): job for job in jobs}
        batch_size = self.config.hydra.sweeper.max_batch_size or len(jobs)
        with self.worker.configure(self.config.hydra, min(batch_size, len(jobs))):
            launcher = Plugins.instance().instantiate_launcher(
                self.context, self.worker, self.config
            )
            try:
                for start in range(0, len(jobs), batch_size):
                    batch = jobs[start : start + batch_size]
                    results = launcher.launch([job.overrides for job in batch], start)
                    for job, result in zip(batch, results, strict=False):
                        if result.status == JobStatus.FAILED:
                            errors[job.path] = _get_error_message(result)
            except Exception as error:  # such as a process that was killed
                log.debug("The launcher failed.", exc_info=True)
                reason = str(error).partition("\n")[0]
                message = f"The launcher stopped at a {type(error).__name__}: {reason}"
                if self.worker.launcher.startswith("submitit"):
                    message += (
                        f" Other jobs may still be running; see the logs in {path}/.submitit."
                    )
                return {job.path: message for job in jobs} | errors
        return errors


def _get_error_message(result: JobReturn) -> str:
    try:
        with redirect_stderr(io.StringIO()):  # Hydra prints a line of its own before it raises
            return str(result.return_value)
    except Exception as error:
        return str(error)


def _read_run(directory: RunDirectory, error: str, job: SweepJob | None = None) -> Run:
    """Return the run in `directory`; it counts as failed unless it is `job`'s and has ended."""
    metrics = directory.read()[1] if directory.metrics.exists() else {}
    is_other = job and get_job_key(metrics) != get_job_key(job.provenance)
    if is_other or metrics["status"] not in ("finished", "failed"):
        metrics |= {"status": "failed", "error": f"It has not finished. {error}".strip()}
    return Run(directory.path, metrics)


class SweepPlanner:
    """Checks jobs, and gives each the directory that holds the same settings, or else a new one."""

    def __init__(self, composer: Composer, config: DictConfig, varying_keys: set[str]) -> None:
        self.composer, self.config, self.varying_keys = composer, config, varying_keys
        self.path = Path(config.hydra.sweep.dir)
        self.git_commits = get_git_commits(composer.config_dir)
        self.recorded: dict[str, dict[str, Any]] = {}  # metrics, by `get_job_key`
        self.paths: dict[str, Path] = {}  # likewise
        self.saved_configs: dict[str, Config] = {}  # likewise, flattened
        self.split_version: int | None = None  # of a sweep that began with an older split
        pattern = "**/metrics.json" if _get_raw_subdir(config) else "*/metrics.json"
        for path in sorted(self.path.glob(pattern)):
            try:
                saved_config, metrics = RunDirectory(path.parent).read()
            except RunError as error:
                raise RunError(f"{error} Move or delete that directory to resume.") from None
            if metrics.get("settings_sha256"):
                key = get_job_key(metrics)
                self.recorded[key], self.paths[key] = metrics, path.parent
                self.saved_configs[key] = flatten_config(saved_config)
                if metrics.get("data", {}).get("held_out"):
                    version = saved_config["dataset"].get("split_version")
                    self.split_version = version or self.split_version
        if self.split_version == 1:
            log.info(
                "This sweep began with a split by position, and its jobs keep that so that they "
                "compare. For a split by content, choose another hydra.sweep.dir."
            )

    def plan_jobs(self, combinations: Sequence[Sequence[str]]) -> list[SweepJob]:
        """Return one job for each distinct combination. A setting need apply to one job only."""
        jobs: dict[str, SweepJob] = {}
        for job in self.check_jobs(combinations):
            key = get_job_key(job.provenance)
            if key not in jobs or len(job.overrides) < len(jobs[key].overrides):
                jobs[key] = job
        return list(map(self.assign_directory, jobs.values()))

    def check_jobs(self, combinations: Sequence[Sequence[str]]) -> list[SweepJob]:
        """Return the unnamed job of each combination; refuse a setting that applies to none."""
        jobs, reasons = zip(*map(self.check_job, combinations, count()), strict=True)
        if unused := {k: text for k, text in reasons[0].items() if all(k in r for r in reasons)}:
            raise InapplicableError(unused)
        return list(jobs)

    def compose_job(self, overrides: list[str], index: int) -> DictConfig:
        """Return the config of job number `index`, as a launcher would compose it."""
        config = self.composer.load_sweep_config(self.config, overrides)
        config.hydra.job.num, config.hydra.job.id = index, str(index)
        return config

    def check_job(self, overrides: Sequence[str], index: int) -> tuple[SweepJob, dict[str, str]]:
        """Return the unnamed job number `index`, and why each dropped key does not apply."""

        def check(kept: list[str]) -> SweepJob:
            config = self.compose_job(kept, index)
            path = self.path / (get_setting(config, "hydra.sweep.subdir") or NAME_PLACEHOLDER)
            config.hydra.runtime.output_dir = escape_interpolations(str(path))
            return build_job(self.composer, check_new_run(config, kept), path, kept)

        try:
            job, _, reasons = drop_inapplicable(check, overrides)
        except InapplicableError as error:  # a setting from a YAML file
            if not error.reasons.keys() <= WITHOUT_VECTORS.keys():
                raise
            resets = [f"{key}={value}" for key, value in WITHOUT_VECTORS.items()]
            kept = [each for each in overrides if get_override_key(each) not in WITHOUT_VECTORS]
            job, _, reasons = drop_inapplicable(check, [*kept, *resets])
            reasons |= error.reasons
        if self.recorded and get_job_key(job.provenance) not in self.recorded:
            self._match_older_format(job)
        return job, reasons

    def _match_older_format(self, job: SweepJob) -> None:
        """Give `job` the hash of the run of an older format that has its settings, if any."""
        planned = flatten_config(job.config)
        for key, metrics in self.recorded.items():
            saved = self.saved_configs[key], metrics.get("overrides", ())
            sources = metrics.get("source_sha256", {})  # format 1 has only the model's file
            is_same_source = sources.items() <= job.provenance["source_sha256"].items()
            if is_same_source and is_same_job(planned, job.overrides, *saved):
                job.provenance["settings_sha256"] = metrics["settings_sha256"]
                job.provenance["source_sha256"] = sources
                job.config["dataset"]["split_version"] = 1
                return

    def assign_directory(self, job: SweepJob) -> SweepJob:
        """Return `job` with its directory, after checking it against an earlier attempt there."""
        if (key := get_job_key(job.provenance)) not in self.paths:
            self.paths[key] = self._choose_directory(job)
        name = self.paths[key].relative_to(self.path).as_posix()
        config = json.loads(
            json.dumps(job.config).replace(NAME_PLACEHOLDER, json.dumps(name)[1:-1])
        )
        if self.split_version and "split_seed" in config["dataset"]:
            config["dataset"].setdefault("split_version", self.split_version)
        if self.has_finished(job):
            _check_inputs(self.paths[key], self.recorded[key], job.provenance)
        overrides = [*job.overrides, f"hydra.sweep.subdir={quote_literal(name)}"]
        return SweepJob(
            self.paths[key], overrides, config, job.provenance | {"git": self.git_commits}
        )

    def has_finished(self, job: SweepJob) -> bool:
        """Return whether an earlier attempt of this sweep finished `job`."""
        return self.recorded.get(get_job_key(job.provenance), {}).get("status") == "finished"

    def _choose_directory(self, job: SweepJob) -> Path:
        """Name it after what varies: of a path only its last part, unless that name is taken."""
        taken = {str(path).casefold(): key for key, path in self.paths.items()}
        path = job.path
        if path.name == NAME_PLACEHOLDER:
            varying = [o for o in job.overrides if get_override_key(o) in self.varying_keys]
            pairs = [override.replace("'", "").lstrip("+~").partition("=") for override in varying]
            short, full = (
                sanitize_filename(",".join(f"{k}={shorten(v)}" for k, _, v in pairs)) or "run"
                for shorten in (lambda value: Path(value).name, lambda value: value[-80:])
            )
            path = self.path / short
            other = self.recorded.get(taken.get(str(path).casefold(), ""))
            if not other or self._get_fixed(other["overrides"]) == self._get_fixed(job.overrides):
                names = chain([short, full], (f"{short}_{number}" for number in count(2)))
                paths = (self.path / name for name in names)
                path = next(each for each in paths if str(each).casefold() not in taken)
        if str(path).casefold() in taken:
            raise RunError(
                f"{path} already holds a run with other settings. Give the same ones to resume "
                "that sweep, or choose another hydra.sweep.dir or hydra.sweep.subdir."
            )
        directory = RunDirectory(path)
        if directory.metrics.exists() or directory.model.exists() or directory.checkpoint.exists():
            directory.check_is_unused()
        return path

    def _get_fixed(self, overrides: list[str]) -> set[str]:
        return {each for each in overrides if get_override_key(each) not in self.varying_keys}


def build_job(composer: Composer, plan: Plan, path: Path, overrides: list[str]) -> SweepJob:
    """Return the job that trains `plan`, which came from `overrides`, in `path`."""
    overrides = [override for override in overrides if not is_hydra_override(override)]
    provenance = build_provenance(plan, overrides, composer.flags, {})
    provenance["data_files"] = hash_data_files(plan)
    return SweepJob(path, overrides, plan.config(), provenance)


def _check_inputs(path: Path, metrics: dict[str, Any], provenance: dict[str, Any]) -> None:
    hashes = ("data_files", "starts_from", "evaluation_sha256")
    if any(metrics.get(name, provenance[name]) != provenance[name] for name in hashes):
        raise RunError(
            f"The data or the vectors have changed since {path} ran. Put them back, or choose "
            "another hydra.sweep.dir."
        )


def run_sweep_job(job: SweepJob, core_count: int | None = None, watch: Watch | None = None) -> Run:
    """Train `job`, from its checkpoint if it has one. A failure is recorded, and not raised."""
    directory = RunDirectory(job.path)
    with directory.lock():
        config, metrics = directory.read() if directory.metrics.exists() else (job.config, {})
        if metrics and get_job_key(metrics) != get_job_key(job.provenance):
            raise RunError(f"{job.path} already holds a run with other settings.")
        if metrics.get("status") == "finished":
            _check_inputs(job.path, metrics, job.provenance)
            return Run(directory.path, metrics)
        with logs.log_to_file(directory.log, []):
            try:
                if has_checkpoint := directory.checkpoint.exists():
                    if _get_targets(config) != _get_targets(job.config):
                        raise RunError(f"{directory.config} names other code than this sweep does.")
                    restore_automatic_precision(config)
                plan = check_config(config if has_checkpoint else job.config)
                check_source(plan, job.provenance, job.path)  # it may have been imported later
                return import_run_experiment()(
                    *(plan, job.path, job.provenance, None),
                    resumes=metrics if has_checkpoint else None,
                    core_count=core_count,
                    watch=watch,
                )
            except Pruned:
                raise
            except (Exception, SystemExit) as error:
                if isinstance(error, SystemExit) and "SUBMITIT_FOLDER" in os.environ:
                    raise  # that is how submitit requeues a job
                return _record_failure(directory, job, config, metrics, error)


def _record_failure(
    directory: RunDirectory,
    job: SweepJob,
    config: Config,
    previous: dict[str, Any],
    error: BaseException,
) -> Run:
    message = str(error) if isinstance(error, NlpexpError) else f"{type(error).__name__}: {error}"
    metrics = directory.read()[1] if directory.metrics.exists() else {}
    if metrics == previous:  # it failed before training, which would have recorded it
        log.debug("The run failed.", exc_info=error)
        metrics = {k: v for k, v in metrics.items() if k != "status"} | job.provenance
        directory.write_config(config)
        directory.write_metrics("failed", metrics | {"error": message})
    log.error("%s failed: %s", directory.path.name, message)
    return Run(directory.path, metrics | {"status": "failed", "error": message})


def _get_targets(config: Config) -> Config:
    return {key: value for key, value in flatten_config(config).items() if key.endswith("_target_")}


@dataclass
class Worker:
    """The task function that Hydra's launcher calls for each job, in whichever process."""

    composer: Composer
    jobs: dict[str, SweepJob] = field(default_factory=dict)  # by directory; none for a plugin's
    launcher: str = "basic"
    core_count: int | None = None  # each job's share
    visible_gpus: str | None = None  # the sweep's CUDA_VISIBLE_DEVICES, if that is set
    launch_id: str = field(default_factory=secrets.token_hex)  # joblib reuses its processes

    @contextmanager
    def configure(self, hydra: DictConfig, job_count: int | None) -> Iterator[None]:
        """Fit the launcher to `job_count` jobs at a time, and let a signal stop them all."""
        self.launcher, self.core_count = configure_launcher(hydra, job_count)
        has_gpus = hydra.launcher.get("gpus_per_node") != 0
        self.visible_gpus = os.environ.get("CUDA_VISIBLE_DEVICES") if has_gpus else ""
        with defer_signals(stop_workers, only_if=self.launcher == "joblib") as signals:
            try:
                yield
            except Exception:
                if not signals:
                    raise
        if signals:
            raise Interrupted(signals)

    def __call__(self, config: DictConfig) -> float | None:
        """Train the current Hydra job, and return its monitored validation metric."""
        hydra = HydraConfig.get()
        if self.launcher == "submitit_local":
            self._restore_visible_gpus()
        job = self.jobs.get(hydra.runtime.output_dir) or self._build_job(config)
        title = (
            f"Job {hydra.job.num + 1}{f' of {len(self.jobs)}' * bool(self.jobs)}: {job.path.name}"
        )
        if self.launcher == "joblib":
            run = run_in_pool(job, self.core_count, self.launch_id)
            if run and run.metrics["status"] == "finished":
                with logs.log_to_console():
                    log.info("%s: valid %s", title, format_metrics(run.metrics["valid"]))
        else:
            with logs.ensure_console(), logs.follow_hydra_logging(hydra):
                log.info("\n%s", title)
                run = self._run_until_requeued(job)
        if not run or run.metrics["status"] != "finished":
            raise RunError(run.metrics["error"] if run else "A signal stopped the job.")
        return get_objective(run)

    def _build_job(self, config: DictConfig) -> SweepJob:
        """Check a job that a sweeper plugin has chosen."""
        hydra = HydraConfig.get()
        overrides = cast(list[str], OmegaConf.to_container(hydra.overrides.task))
        with chdir(hydra.runtime.cwd):
            plan = check_new_run(config, overrides)
            job = build_job(self.composer, plan, Path(hydra.runtime.output_dir), overrides)
            job.provenance["git"] = get_git_commits(self.composer.config_dir)
        return job

    def _restore_visible_gpus(self) -> None:
        """submitit shows a job no GPU, or the host's first `gpus_per_node`, whoever owns them.

        CUDA reads the variable once, so this comes before any import of torch.
        """
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        if self.visible_gpus is not None:
            os.environ["CUDA_VISIBLE_DEVICES"] = self.visible_gpus

    def _run_until_requeued(self, job: SweepJob) -> Run:
        """Under submitit, forward each signal after a checkpoint. It requeues the job on its own
        signal, and ignores the SIGTERM that Slurm may send before that.
        """
        is_local = self.launcher == "submitit_local"  # Slurm shows each job its own GPUs
        with _select_gpu(Path(HydraConfig.get().sweep.dir)) if is_local else nullcontext():
            while True:
                try:
                    return run_sweep_job(job, self.core_count)
                except Interrupted as interrupt:
                    if not self.launcher.startswith("submitit"):
                        raise
                    for number in interrupt.signals:
                        signal.raise_signal(number)


def configure_launcher(hydra: DictConfig, job_count: int | None) -> tuple[str, int | None]:
    """Set the launcher's defaults for `job_count` jobs. Return its kind, and each job's cores."""
    launcher, core_count = hydra.launcher, get_thread_count()
    if launcher._target_.endswith(".JoblibLauncher"):
        if launcher.n_jobs < 1:
            launcher.n_jobs = _import_cuda().device_count() or core_count + 1 + launcher.n_jobs
        launcher.n_jobs = max(1, min(launcher.n_jobs, job_count or launcher.n_jobs))
        launcher.batch_size = 1
        kind = "joblib" if launcher.n_jobs > 1 else "basic"  # one runs in this process
        return kind, max(1, core_count // launcher.n_jobs)
    if launcher._target_.endswith("submitit_launcher.SlurmLauncher"):
        typed = cast(list[str], OmegaConf.to_container(hydra.overrides.hydra))
        if "hydra.launcher.max_num_timeout" not in map(get_override_key, typed):
            launcher.max_num_timeout = launcher.max_num_timeout or MAX_SLURM_TIMEOUTS
        return "submitit_slurm", launcher.cpus_per_task or 1
    if launcher._target_.endswith("submitit_launcher.LocalLauncher"):  # all its jobs run at once
        return "submitit_local", launcher.cpus_per_task or max(1, core_count // (job_count or 1))
    return "basic" if launcher._target_.endswith(".BasicLauncher") else "plugin", None


def run_in_pool(
    job: SweepJob, core_count: int | None, launch_id: str, watch: Watch | None = None
) -> Run | None:
    """Train `job` in a pool's process. Return None if a signal has stopped `launch_id`.

    A signal that comes while the job is being built stops it after its first step.
    """
    record_stop_signals(launch_id)
    hydra = HydraConfig.get()
    with defer_signals(lambda: _stopped_launches.add(launch_id)), suppress(Interrupted):
        if launch_id not in _stopped_launches:
            with (
                logs.log_to_console(quiet=True),
                logs.follow_hydra_logging(hydra),
                _select_gpu(Path(hydra.sweep.dir)),
            ):
                return run_sweep_job(job, core_count, watch)
    return None


def record_stop_signals(launch_id: str) -> None:
    """Keep an idle worker alive on a signal: its death would make the pool kill the others."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: _stopped_launches.add(launch_id))


def stop_workers() -> None:
    """Signal each worker to save a checkpoint. If this process exited, joblib would kill them."""
    if sys.platform == "win32":  # they get Ctrl-C themselves, and os.kill would end them at once
        return
    for process in multiprocessing.active_children():
        if process.pid:
            with suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGTERM)


def _import_cuda() -> Any:
    import torch

    return torch.cuda


@contextmanager
def _select_gpu(sweep_path: Path) -> Iterator[None]:
    """Spread the running jobs of a sweep evenly over the GPUs, if there are several."""
    if (gpu_count := (cuda := _import_cuda()).device_count()) < 2:
        yield
        return
    with acquire_worker_index(sweep_path) as index, cuda.device(index % gpu_count):
        yield


@contextmanager
def acquire_worker_index(sweep_path: Path) -> Iterator[int]:
    """Yield the lowest index that no other running job of the sweep in `sweep_path` holds."""
    for index in count():
        with suppress(Timeout):
            (lock := FileLock(sweep_path / f".slot{index}.lock", timeout=0)).acquire()
            break
    try:
        yield index
    finally:
        lock.release()
