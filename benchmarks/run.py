"""Time seqweave beside the floor and its peers, on 2 ranks of 1 thread, on loopback and a link."""

import contextlib
import io
import json
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.ratios import Ratio
from benchmarks.workloads import GAUGE, HEAD_SIZE, WORKLOADS
from seqweave.cli import launch
from seqweave.cli.main import main as seqweave
from seqweave.cli.output import print_table
from tests import network

MEGABITS = 400
WIRES = ("loopback", "link")


def measure(wire, rows, arguments):
    """Each row's seconds, by contender and round."""
    with contextlib.ExitStack() as stack:
        hosts = stack.enter_context(network.two_hosts(MEGABITS)) if wire == "link" else None
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        ranks = []
        for rank in range(2):
            numbers = map(str, (rank, arguments.rounds, int(not arguments.no_peers)))
            words = [sys.executable, "-m", "benchmarks.rank", folder, *numbers, *rows]
            command = hosts[rank].command(*words) if hosts else words
            ranks.append(stack.enter_context(subprocess.Popen(command, start_new_session=True)))
            stack.callback(ranks[-1].kill)
        while None in (codes := [process.poll() for process in ranks]) and not any(codes):
            time.sleep(0.5)
        if any(codes):
            raise OSError(f"a rank of the {wire} benchmark failed")
        return json.loads(Path(folder, "0.json").read_text())


def ratio(times, name, base):
    return Ratio.of([a / b for a, b in zip(times[name], times[base], strict=True)])


def core_rate(gauge_seconds):
    """TFLOP/s of the local kernel, which drifts from round to round."""
    batch, heads, length, size = GAUGE
    return 4 * batch * heads * length**2 * size / gauge_seconds / 1e12


def estimate(work, tflops):
    """What `seqweave plan` says of this row on the link, in seconds."""
    flags = (
        f"plan --json --cluster cpu --ranks 2 --ranks-per-host 1 --network-gbps {MEGABITS / 1000}"
    )
    flags += f" --length {work.length} --heads {work.heads} --kv-heads {work.kv_heads}"
    flags += f" --head-size {HEAD_SIZE} --dtype {str(work.dtype).removeprefix('torch.')}"
    flags += " --causal" * work.causal + " --backward" * work.backward
    flags += f" --window {work.window}" * bool(work.window)
    flags += f" --documents {','.join(map(str, work.documents))}" * bool(work.documents)
    flags += f" --tflops {tflops}"
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        seqweave(flags.split())
    strategies = json.loads(printed.getvalue())["strategies"]
    allowed = (each for each in strategies if "ulysses" in each["strategy"] or not work.ulysses)
    return next(allowed)["estimated_seconds"]


def summary(wire, row, times):
    ours = ratio(times, "seqweave", "floor")
    found = {"wire": wire, "row": row, "floor": statistics.median(times["floor"]), "ours": ours}
    if peers := [name for name in times if not name.startswith(("gauge", "floor", "seqweave"))]:
        found["peer"] = peer = min(peers, key=lambda name: ratio(times, name, "floor"))
        found["theirs"], found["lead"] = ratio(times, peer, "floor"), ratio(times, peer, "seqweave")
    if fixed := [name for name in times if name.startswith("seqweave ")]:
        found["choice"] = max(ratio(times, "seqweave", name) for name in fixed)
    if wire == "link":
        estimates = [estimate(WORKLOADS[row], core_rate(seconds)) for seconds in times["gauge"]]
        found["estimate"] = ratio(times | {"estimate": estimates}, "estimate", "seqweave")
    return found | {"times": times}


def run(arguments):
    results = []
    for wire in arguments.wire or WIRES:
        rows = [row for row in arguments.row or WORKLOADS if wire in WORKLOADS[row].wires]
        print(f"timing over the {wire}: {', '.join(rows)}", file=sys.stderr)
        try:
            measured = measure(wire, rows, arguments) if rows else {}
        except network.Unavailable as reason:
            print(f"skipped the link, which needs root and iproute2: {reason}", file=sys.stderr)
            continue
        results += [summary(wire, row, times) for row, times in measured.items()]
    ratios = "ours", "theirs", "lead", "choice", "estimate"
    print_table(
        f"Medians of {arguments.rounds} rounds' ratios, with their 95% confidence intervals",
        (
            "wire",
            "row",
            "floor",
            "fastest peer",
            "seqweave / floor",
            "peer / floor",
            "lead",
            "automatic / best fixed",
            "estimate / measured",
        ),
        [
            (
                each["wire"],
                each["row"],
                f"{each['floor'] * 1000:.1f} ms",
                each.get("peer", "-"),
                *(str(each.get(key, "-")) for key in ratios),
            )
            for each in results
        ],
    )
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1))
    if arguments.chart:
        from benchmarks.chart import draw

        draw(arguments.chart, results)
    return 0


if __name__ == "__main__":
    parser = launch.Parser(prog="make bench", description=__doc__)
    parser.add_argument("--row", action="append", choices=WORKLOADS, help="default: all")
    parser.add_argument("--wire", action="append", choices=WIRES, help="default: both")
    parser.add_argument("--rounds", type=launch.positive, default=6)
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every round's times")
    parser.add_argument("--chart", type=Path, metavar="FILE")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # end the ranks and the link then too
    sys.exit(launch.plainly(run, parser.parse_args()))
