"""The options that commands share."""

from typing import Annotated, Any

import typer

from tuner.cli.output import complain, printable
from tuner.spec.settings import MAX_REVISION, source_url

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Db = Annotated[
    str | None, typer.Option("--db", metavar="URL", help="The tuning database. [default: TUNER_DB]")
]
Arch = Annotated[str | None, typer.Option("--arch", help="Like sm_90a, or cpu. [default: this machine's]")]
Gpu = Annotated[
    str | None, typer.Option("--gpu", metavar="NAME", help="Like H100. [default: this machine's]")
]
OnlyOp = Annotated[
    str | None, typer.Option("--op", help="Only this operator: a name, or package.module:object.")
]
OnlyArch = Annotated[str | None, typer.Option("--arch", help="Only this architecture.")]
OnlyGpu = Annotated[str | None, typer.Option("--gpu", metavar="NAME", help="Only this model.")]
_OP_HELP = "A registered name, or package.module:object."
Op = Annotated[str, typer.Option("--op", help=_OP_HELP)]
OptionalOp = Annotated[str | None, typer.Option("--op", help=_OP_HELP)]
AnyOp = Annotated[str | None, typer.Option("--op", help=f"{_OP_HELP} [default: all]")]
Shape = Annotated[str, typer.Option("--shape", help="Like rows=4096,k=2048.")]
Trials = Annotated[int | None, typer.Option(help="Trials for each bucket, earlier ones included.")]
Timeout = Annotated[str, typer.Option(help="How long one candidate may run. A compile gets twice as long.")]
Url = Annotated[str | None, typer.Option(help="A service or an exported file. [default: TUNER_URL]")]
ServiceUrl = Annotated[str | None, typer.Option("--url", help="The service. [default: TUNER_URL]")]
Revision = Annotated[
    int | None, typer.Option(min=0, max=MAX_REVISION, help="[default: TUNER_REVISION, else the latest]")
]


def note_local(db: str | None, advice: str = "--db says so outright.") -> None:
    """Say that a command uses the local database, where TUNER_URL suggests that the user meant another."""
    if db is None and source_url():
        complain(f"this uses the database of TUNER_DB, not TUNER_URL. {advice}")


def only(op: str | None, arch: str | None, gpu: str | None) -> dict[str, Any]:
    """The three filters, as the database spells them. Its operators need not be importable here."""
    from tuner.spec import gpus, registry

    if op and (":" in op or op in registry.installed()):
        op = registry.load(op).name
    return {
        "op": op and printable(op),
        "arch": arch and gpus.read_arch(arch),
        "gpu": gpu and gpus.model_name(printable(gpu)),
    }


def is_wanted(keyed: object, wanted: dict[str, Any]) -> bool:
    """Whether a key or an entry passes the filters that `only` gave."""
    return all(one in (None, getattr(keyed, name)) for name, one in wanted.items())
