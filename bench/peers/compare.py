"""Times PyTorch at its best beside our benchmarks of the same name. docs/performance.md gives the method."""
import argparse
import ctypes.util
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import report

HERE = Path(__file__).resolve().parent
SECONDS_PER_UNIT = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1}


class Child(subprocess.Popen):
    """A child's peak memory is at least its parent's, which is why this program does not import torch."""

    def __init__(self, *command, **environment):
        pipe = subprocess.PIPE
        super().__init__(command, stdin=pipe, stdout=pipe, text=True, env=os.environ | environment)

    def finish(self):
        """Its remaining output, and the most bytes that it had resident."""
        self.stdin.close()
        output = self.stdout.read()
        _, status, usage = os.wait4(self.pid, 0)
        self.returncode = os.waitstatus_to_exitcode(status)
        if self.returncode:
            sys.exit(f"{' '.join(map(str, self.args))} ended with status {self.returncode}")
        return output, usage.ru_maxrss * 1024


class PyTorch(Child):
    def __init__(self, environment):
        super().__init__(sys.executable, "-W", "ignore", HERE / "pytorch_side.py", **environment)

    def ask(self, *request):
        print(json.dumps(request), file=self.stdin, flush=True)
        return json.loads(self.stdout.readline() or sys.exit(f"PyTorch's process died on the request {request}"))


def allocators():
    """The environment for each. Neither is the faster on every row."""
    library = ctypes.util.find_library("tcmalloc_minimal") or sys.exit("install tcmalloc: libtcmalloc-minimal4")
    return {"glibc": {}, "tcmalloc": {"LD_PRELOAD": library, "THP_MEM_ALLOC_ENABLE": "1"}}


def our_rows(binary):
    listing, _ = Child(binary, "--benchmark_list_tests").finish()
    return {name.removesuffix("/real_time") for name in listing.split()}


def run_ours(row, flags):
    """Google Benchmark's record of one row, with its seconds and the process's peak memory."""
    only, duration = f"--benchmark_filter=^{re.escape(row)}(/real_time)?$", f"--benchmark_min_time={flags.seconds}"
    output, peak_bytes = Child(flags.binary, only, duration, "--benchmark_format=json").finish()
    (record,) = json.loads(output)["benchmarks"]
    return record | {"seconds": record["real_time"] * SECONDS_PER_UNIT[record["time_unit"]], "bytes": peak_bytes}


def sizes_in(label):
    return {name: int(value) if value.isdigit() else value for name, value in re.findall(r"(\w+)=(\S+)", label)}


def peer_bytes(row, sizes, environment):
    """The peak of a new process that runs a few eager steps: the compiler would only add to it."""
    peer = PyTorch(environment)
    peer.ask("choose", row, sizes, False)
    peer.ask("round", 0)
    return peer.finish()[1]


def compare(row, peers, flags):
    """Round by round: ours, then every way of PyTorch's under each allocator. Each side keeps its best."""
    ours, peaks, times = [], [], {}
    for _ in range(flags.rounds):
        ours.append(run_ours(row, flags))
        if report.shape_of(row) in report.PEAK_SHAPES and (peak := f"peak/{report.type_of(row)}") in flags.available:
            peaks.append(run_ours(peak, flags)["FLOP/s"])
        sizes = sizes_in(ours[0]["label"]) if row in report.MAIN_ROWS else None
        for allocator, peer in peers.items():
            if len(ours) == 1:
                peer.ask("choose", row, sizes, not flags.eager)
            for way, outcome in peer.ask("round", flags.seconds).items():
                if isinstance(outcome, str):
                    print(f"{row}: PyTorch cannot run '{way}' with {allocator}: {outcome}", file=sys.stderr)
                else:
                    times.setdefault(f"{way}, {allocator}", []).append(outcome)
    forms = {way: min(rounds) for way, rounds in times.items()} or sys.exit(f"{row}: PyTorch has no way to run it")
    best = min(ours, key=lambda record: record["seconds"])
    result = {"peer": min(forms.values()), "ours": best["seconds"], "forms": forms}
    if peaks:
        result["share_of_peak"] = best["FLOP/s"] / max(peaks)
    if report.shape_of(row) in report.MEMORY_SHAPES:
        result["our_bytes"] = min(record["bytes"] for record in ours)
        result["peer_bytes"] = min(peer_bytes(row, sizes, environment) for environment in allocators().values())
    return result


def main():
    parser = argparse.ArgumentParser(prog="bench/compare [NAME]", description=__doc__)
    parser.add_argument("binary", help=argparse.SUPPRESS)
    parser.add_argument("--general", action="store_true", help="the hundreds of rows of general.py, not the main ones")
    parser.add_argument("--filter", default="", metavar="REGEX", help="only the rows whose names hold a match")
    parser.add_argument("--eager", action="store_true", help="deny PyTorch torch.compile, for a quick look")
    parser.add_argument("--rounds", type=int, default=3, help="turns for each side (default: %(default)s)")
    parser.add_argument("--seconds", type=float, default=0.5, help="for each timing in a round (default: %(default)s)")
    parser.add_argument("--json", type=Path, help="for the results (default: build/compare.json, or build/general.json)")
    flags = parser.parse_args()
    if flags.rounds < 1:
        parser.error("--rounds must be at least 1")
    flags.json = flags.json or HERE.parents[1] / "build" / ("general.json" if flags.general else "compare.json")
    flags.available = our_rows(flags.binary)

    peers = {name: PyTorch(environment) for name, environment in allocators().items()}
    general = [peer.ask("general_rows") for peer in peers.values()][0]  # no timing starts until both have loaded
    wanted = [row for row in (general if flags.general else report.MAIN_ROWS) if re.search(flags.filter, row)]
    rows = [row for row in wanted if row in flags.available] or sys.exit("no row of these benchmarks matches")
    if len(rows) < len(wanted):
        print(f"{len(wanted) - len(rows)} of the {len(wanted)} rows are not in {flags.binary}", file=sys.stderr)

    results = {}
    for row in rows:
        result = results[row] = compare(row, peers, flags)
        flags.json.write_text(json.dumps(results, indent=1))  # an interrupted run keeps its rows
        ours, theirs = (report.milliseconds(result[side]) for side in ("ours", "peer"))
        way = min(result["forms"], key=result["forms"].get)
        print(f"{row:36} {ours:>8} ms  PyTorch {theirs:>8} ms {report.ratio(result):6.2f}x  {way}", flush=True)
    for peer in peers.values():
        peer.finish()
    print(*report.summary(results), sep="\n")


if __name__ == "__main__":
    main()
