"""Time one damped solve by several methods, with each one's error, and measure costs against n."""

import argparse
import importlib.util
from importlib.metadata import version
from pathlib import Path

from ..common import machine
from .comparison import compare, has_curvlinops
from .problem import DAMPING
from .scaling import FITTED, measure

# The paper's exponents. It forms every n×n block of the inverse, which a solve does not need.
_PAPER = {"structured": (1, 2, 2), "dense": (2, 3, 2)}
_DENSE_LIMIT = 16_384  # the most parameters that `to_dense` takes


def _parse(argv):
    parser = argparse.ArgumentParser(
        "python -m benchmarks.side_by_side",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--n", type=int, default=1_000, help="inputs; also the dense curve's largest n")
    add("--m", type=int, default=8, help="hidden units")
    add("--samples", type=int, default=100_000, help="examples for curvlinops")
    add("--largest-n", type=int, default=1_000_000, help="the structured curve's largest n")
    add("--seconds", type=float, default=2.0, help="repeat each timing for this long")
    add("--plot", type=Path, metavar="PATH", help="draw the curves in this .svg or .png file")
    args = parser.parse_args(argv)
    # Each curve needs three sizes for its slope.
    for name, least in {"n": 4, "m": 1, "samples": 1, "largest_n": 100}.items():
        if (value := getattr(args, name)) < least:
            parser.error(f"--{name.replace('_', '-')} must be at least {least}; got {value}")
    if (d := (args.n + 2) * args.m) > _DENSE_LIMIT:
        parser.error(f"--n must keep (n + 2)m within {_DENSE_LIMIT:,}, to be dense; got {d:,}")
    if args.plot and args.plot.suffix not in (".svg", ".png"):
        parser.error(f"--plot must end in .svg or .png; got {args.plot}")
    if args.plot and not importlib.util.find_spec("matplotlib"):
        parser.error("--plot needs Matplotlib; install the bench extra")
    return args


def _print_comparison(args):
    print(f"\nOne solve at n = {args.n:,}, m = {args.m}, damping {DAMPING:g}; tanh, float64")
    if has_curvlinops():
        versions = f"curvlinops {version('curvlinops-for-pytorch')}, torch {version('torch')}"
        print(f"{versions}, on {args.samples:,} samples")
    else:
        print("curvlinops is not installed, so its rows are left out")
    print(f"{'method':36}{'seconds':>10}{'× ngd_xp':>10}{'error':>10}")
    ours = None
    for method, seconds, error in compare(args.n, args.m, args.samples, args.seconds):
        ours = ours or seconds
        print(f"{method:36}{seconds:10.3g}{seconds / ours:10,.0f}{error:10.2g}", flush=True)


def _print_curves(curves, m):
    print(f"\nCosts against n at m = {m}; slopes fit the {FITTED} largest sizes")
    for name, curve in curves.items():
        print(f"\n{name:12}{'storage, bytes':>16}{'seconds':>12}{'working, bytes':>16}")
        for n, storage, seconds, working in zip(*curve, strict=True):
            print(f"{n:<12,}{storage:16,}{seconds:12.3g}{working:16,}")
        slopes = map(curve.slope, ("storage", "seconds", "working"))
        print("{:12}{:16.2f}{:12.2f}{:16.2f}".format("slope", *slopes))
        print("{:12}{:16}{:12}{:16}".format("the paper's", *_PAPER[name]))


def main(argv=None):
    args = _parse(argv)
    print(machine())
    _print_comparison(args)
    curves = measure(args.m, args.largest_n, args.n, args.seconds)
    _print_curves(curves, args.m)
    if args.plot:
        from .plot import draw

        draw(curves, args.m, args.plot)
        print(f"\nWrote {args.plot}")


if __name__ == "__main__":
    main()
