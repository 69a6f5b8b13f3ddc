"""Set two results of `test` side by side, with a paired bootstrap interval of each difference."""

from pathlib import Path

from tabulate import tabulate

from lit_dlm.cli.flags import Flags
from lit_dlm.escaping import for_terminal
from lit_dlm.evaluation.results import compare, read_results


def main(args: list[str]) -> None:
    parser = Flags("compare", __doc__)
    parser.add_argument("a", type=Path, help="A JSON file that `test` wrote, or its folder.")
    parser.add_argument("b", type=Path, help="Another, on the same examples.")
    names = parser.read(args[1:])
    a, b = read_results(names.a), read_results(names.b)
    rows = [
        (for_terminal(name), first, second, second - first, f"[{low:+.3g}, {high:+.3g}]", "*" * (low > 0 or high < 0))
        for name, first, second, low, high in compare(a, b)
    ]
    print(for_terminal(f"A: {names.a} ({a['model']})\nB: {names.b} ({b['model']})\n"))
    print(tabulate(rows, ["", "A", "B", "B - A", "95% interval", ""], "plain", ("", ".4g", ".4g", "+.3g")), end="\n\n")
    print(
        f"* The interval leaves out 0. It resamples the {len(a['examples']):,} examples, not the runs or the machine."
    )
    print("This comparison is not saved. A `sweep` under several seeds shows the noise of training too.")
