"""The options that commands share."""

from typing import Annotated, Any

import typer

from tuner.cli.output import printable
from tuner.spec.settings import MAX_REVISION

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
AnyOp = Annotated[str | None, typer.Option("--op", help=f"{_OP_HELP} [default: all]")]
Shape = Annotated[str, typer.Option("--shape", help="Like rows=4096,k=2048.")]
Url = Annotated[str | None, typer.Option(help="A service or an exported file. [default: TUNER_URL]")]
Revision = Annotated[
    int | None, typer.Option(min=0, max=MAX_REVISION, help="[default: TUNER_REVISION, else the latest]")
]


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
