"""Build each model class of diffusers and transformers small, and run it against one process."""

import os
import re
import sys
from pathlib import Path

import diffusers
import transformers

import seqweave as sw
from seqweave.cli import launch
from seqweave.cli.output import print_table, progress
from tests.sweep import autoencoders, diffusion, language, recurrent
from tests.zoo.small_language_models import VOCABULARY

# Each lists its `classes`, can `run` one, and says whether all their results `fall_short`.
FAMILIES = {
    "diffusion": diffusion,
    "autoencoders": autoencoders,
    "language": language,
    "recurrent": recurrent,
}


def markdown(columns, results):
    rows = [columns, ["---"] * len(columns), *(each.cells() for each in results)]
    escaped = ([re.sub(r"([_*|<`])", r"\\\1", cell) for cell in row] for row in rows)
    return "".join(f"| {' | '.join(row)} |\n" for row in escaped)


def sweep(arguments):
    diffusers.logging.set_verbosity_error()
    transformers.logging.set_verbosity_error()
    cp, asked = sw.ContextParallel(timeout=300), arguments.names
    known = {title: FAMILIES[title].classes() for title in arguments.family or FAMILIES}
    if unknown := sorted(set(asked).difference(*known.values())):
        raise ValueError(f"the sweep has no class {', '.join(unknown)}")
    failed, tables = False, []
    for title, classes in known.items():
        family, names = FAMILIES[title], [each for each in classes if each in (asked or classes)]
        results = [family.run(name, cp, arguments) for name in progress(names, title, cp.rank == 0)]
        verdicts = [each.verdict for each in results]
        failed |= "WRONG" in verdicts or "FAILED" in verdicts
        failed |= not asked and family.fall_short(results)
        if results and cp.rank == 0:
            counts = "; ".join(f"{verdicts.count(each)} {each}" for each in sorted(set(verdicts)))
            print_table(f"{title}: {counts}", family.COLUMNS, [each.cells() for each in results])
            tables.append(markdown(family.COLUMNS, results))
    if cp.rank == 0 and arguments.markdown:
        arguments.markdown.write_text("\n".join(tables))
    return int(failed)


if __name__ == "__main__":
    parser = launch.Parser(prog="make sweep", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CLASS", help="default: all")
    parser.add_argument("--family", action="append", choices=FAMILIES, help="default: all")
    parser.add_argument("--ranks", type=launch.positive, default=3, help="(%(default)s)")
    parser.add_argument("--tokens", type=launch.positive, help="of a language model")
    parser.add_argument("--vocabulary", type=launch.positive, default=VOCABULARY, help="at least")
    parser.add_argument("--compile", choices=["whole", "blocks"], help="a diffusion transformer")
    parser.add_argument("--markdown", type=Path, metavar="FILE", help="write the tables there too")
    arguments = parser.parse_args()
    # The backward of transformers' Mamba 1 frees a large block for each token. The profiler's
    # events would pin those in glibc's heap, and a process would grow to many GiB.
    os.environ.setdefault("MALLOC_MMAP_THRESHOLD_", str(2**18))
    sys.exit(launch.on_ranks(sweep, arguments, arguments.ranks))
