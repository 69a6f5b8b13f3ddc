from pathlib import Path

from lit_dlm.runs.sweeping.file import Setting
from lit_dlm.runs.sweeping.points import plan_points


def test_a_newer_setting_names_another_run_once_it_is_changed():
    flags = [
        ("--config=tiny/pdd",),
        ("--config=tiny/pdd", "--model.lora.adapters_only=false"),
        ("--config=tiny/pdd", "--model.lora.adapters_only=true"),
    ]
    points = plan_points([Setting({}, training, ()) for training in flags], [0], Path())
    assert [len(point.settings) for point in points] == [2, 1]
