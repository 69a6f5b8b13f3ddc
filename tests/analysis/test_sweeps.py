from dataclasses import replace
from itertools import combinations

import pandas as pd
import pytest

from lit_dlm import UserError
from lit_dlm.analysis import Plot, SweepResults, read_sweep
from tests.tiny import ROOT

NASTY = "=1|<b>$\\x$"


@pytest.fixture
def results():
    rows = [
        {
            "kind": kind,
            "size": size,
            "seed": seed,
            "run": "r",
            "error": "",
            "score": score,
            "pass@1": 0.1,
            "pass@4": 0.4,
        }
        for kind, size, scores in [
            ("a", "08", (1, 3)),
            ("a", "NA", (5, 5)),
            (NASTY, "08", (2, 8)),
            (NASTY, "NA", (7, 0)),
        ]
        for seed, score in enumerate(scores)
    ]
    rows[-1] |= {"error": "@failed", "score": None}
    return SweepResults("T", {"kind": ["a", NASTY], "size": ["08", "NA"]}, ["score"], Plot(), pd.DataFrame(rows))


def test_the_table_has_means_and_standard_errors_of_the_seeds_that_finished(results):
    cells = [[cell.strip() for cell in line.split(" | ")[2:]] for line in results.table().splitlines()[2:]]
    assert [score for score, _ in cells] == ["2.00 ± 1.00", "5.00 ± 0.00", "5.00 ± 3.00", "7.00"]
    assert [seeds[0] for _, seeds in cells] == ["2", "2", "2", "1"]
    assert r"=1\|\<b\>" in results.table()


def test_a_mean_that_leaves_out_a_finished_seed_says_so(results):
    results.rows.loc[0, "score"] = float("nan")
    assert "3.00 (of 1)" in results.table()


def test_labels_come_back_from_the_folder_as_the_text_that_they_were(results, tmp_path):
    results.write(tmp_path)
    pd.testing.assert_frame_equal(read_sweep(tmp_path).rows, results.rows, check_dtype=False)
    assert ",'@failed," in (tmp_path / "results.csv").read_text()


def test_each_kind_of_figure_draws_the_means(results):
    def panel(**plot):
        return results.figure(Plot(**plot)).axes[0]

    assert [list(line[0].get_ydata()) for line in panel().containers] == [[2, 5], [5, 7]]
    assert [bar.get_height() for bar in panel(kind="bars").patches] == [2, 5, 5, 7]
    assert panel(kind="heatmap").images[0].get_array().tolist() == [[2, 5], [5, 7]]
    assert list(panel(x="score", y="pass@1").containers[0][0].get_xdata()) == [2, 5]
    assert list(panel(kind="profile", y="pass@").containers[0][0].get_ydata()) == [0.1, 0.4]
    with pytest.raises(UserError, match="choose from score"):
        panel(y="scroe")


def test_verdicts_come_back_from_the_folder_and_say_what_would_decide(results, tmp_path):
    shared = {"measure": "score", "baseline": 2.0, "seeds": 2, "questions": 0, "changed": "model.a, model.b"}
    rows = [
        {"difference": 3.0, "low": -1.0, "high": 7.0, "seeds_needed": 9.0, "verdict": "cannot tell", **shared},
        {"difference": -0.5, "low": -0.75, "high": -0.25, "seeds_needed": 2.0, "verdict": "lower", **shared},
    ]
    index = pd.MultiIndex.from_tuples([(NASTY, "08"), (NASTY, "NA")], names=["kind", "size"])
    replace(results, baseline={"kind": "a"}, differences=pd.DataFrame(rows, index)).write(tmp_path)
    found = read_sweep(tmp_path)
    pd.testing.assert_frame_equal(
        found.differences, pd.DataFrame(rows, index), check_dtype=False, check_index_type=False
    )
    for text in ("+3.0 (-1.0, +7.0)", "cannot tell: needs about 9 seeds", "-0.50 (-0.75, -0.25)", "several settings"):
        assert text in found.verdicts()


@pytest.mark.parametrize("name", ["demo", "threshold"])
def test_no_names_on_a_frontier_overlap_and_none_is_missing(name):
    sweep = read_sweep(ROOT / "results" / name)
    (figure := sweep.figure()).draw_without_rendering()
    boxes = [text.get_window_extent() for text in figure.axes[0].texts if text.get_text()]
    assert len(boxes) == len(sweep.summary().drop_duplicates([*list(sweep.axes)[:-1], "tpf", "accuracy"]))
    assert not any(a.overlaps(b) for a, b in combinations(boxes, 2))
