"""Runs one stored trial again, by itself."""

from statistics import median

from tuner.db.store import Store
from tuner.measure.compiler import Binary, CompilePool
from tuner.measure.failures import Failure
from tuner.measure.protocol import DEFAULT_TIMEOUT_S, TASKS, Subject
from tuner.search.jobs import key_for, read_seconds, trial_of
from tuner.search.machine import Machine
from tuner.search.scheduler import Runner
from tuner.search.workload import load_operator, named_operator
from tuner.spec.config import Config
from tuner.spec.errors import InputError, TunerError
from tuner.spec.operator import Operator
from tuner.spec.provenance import provenance
from tuner.spec.records import Trial


def retry(
    trial_id: int,
    op: str | Operator | None = None,
    *,
    timeout: float | str = DEFAULT_TIMEOUT_S,
    device: str | None = None,
    db: str | None = None,
) -> Trial:
    """Put the trial's config through all that a winner must pass, and store the outcome as a new trial.

    If it passes, the next sweep of its bucket counts it again.
    """
    seconds = read_seconds("the timeout", timeout)
    with Store(db) as store:
        if not (found := store.trial(trial_id)):
            raise InputError(f"{store.name} has no trial {trial_id}: `tuner show --trials` lists them")
        key, old = found
        operator = load_operator(op) if op else named_operator(key.op)
        if (operator.name, operator.version) != (key.op, key.version):
            raise InputError(
                f"trial {trial_id} is of {key.op} version {key.version}: name that one with --op"
            )
        problem = operator.problem(old.problem)
        with (
            Machine(device or ("cpu" if key.arch == "cpu" else None)) as machine,
            CompilePool(2 * seconds, 1) as pool,
        ):
            fitting = (one for one in machine.runners if key_for(operator, problem, one.device) == key)
            if not (runner := next(fitting, None)):
                raise InputError(f"trial {trial_id} ran on {key.gpu}: run this where there is one")
            if (config := operator.restore(old.config, key.bucket, runner.device)) is None:
                raise InputError(f"the config of trial {trial_id} is no longer legal: {old.config}")
            subject = Subject(operator, problem, runner.where, seconds)
            outcome: Failure | float | None = pool.finish(Binary.of(operator, config, problem, runner.device))
            if outcome is None:
                outcome = _final_alone(runner, subject, config)
        code = provenance(operator.implementation(config))
        return store.add_trials(key, [trial_of(config, problem, code, outcome)])[0]


def _final_alone(runner: Runner, subject: Subject, config: Config) -> Failure | float:
    """The config's failure, or its time at the problem, in a final that has no other finalist."""
    incumbents, prove_all = list[int](), True
    answer = runner.worker.call(f"{TASKS}:final", subject, [config], incumbents, prove_all)
    if isinstance(answer, Failure):
        if not answer.blame:
            raise TunerError(answer.error)
        return answer
    [samples_by_point] = answer.samples
    return float(median(samples_by_point[0]))
