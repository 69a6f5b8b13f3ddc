"""`compare`: two results of `test` on the same examples, with a paired bootstrap interval of each difference."""

from pathlib import Path

from lit_dlm.cli.flags import Flags
from lit_dlm.escaping import for_terminal
from lit_dlm.evaluation.results import compare, read_results
from lit_dlm.program import program


def main(args: list[str]) -> None:
    parser = Flags(
        "compare", "Set two results of `test` side by side, with a paired bootstrap interval of each difference."
    )
    parser.add_argument("a", type=Path, help="A JSON file that `test` wrote, or its folder.")
    parser.add_argument("b", type=Path, help="Another, on the same examples.")
    names = parser.read(args[1:])
    a, b = read_results(names.a), read_results(names.b)
    differences = list(compare(a, b))
    print(for_terminal(f"A: {names.a} ({a['model']})\nB: {names.b} ({b['model']})\n"))
    print(f"{'':<32}{'A':>10}{'B':>10}{'B - A':>11}   95% interval")
    for name, first, second, low, high in differences:
        mark = "  *" if low > 0 or high < 0 else ""
        values = f"{first:>10.4g}{second:>10.4g}{second - first:>+11.3g}"
        print(f"{for_terminal(name):<32}{values}   [{low:+.3g}, {high:+.3g}]{mark}")
    print(
        f"\n* The interval leaves out 0. It resamples the {len(a['examples']):,} examples, not the runs or the machine."
    )
    print(f"Nothing is stored. Next, for the noise of training too: {program()} sweep --config FILE --seeds [0,1,2]")
