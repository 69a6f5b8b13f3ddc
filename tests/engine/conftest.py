import pytest
import torch

from lit_dlm.engine.stepping import graphs
from tests.engine import stand_ins


@pytest.fixture
def recordings(monkeypatch):
    """One entry for each graph that is recorded: a real one on a GPU."""
    seen, record = [], graphs.record if torch.cuda.is_available() else stand_ins.record

    def counted(*args):
        try:
            recorded = record(*args)
        except graphs.RecordingError as error:
            pytest.fail(f"Not recorded: {error}")
        seen.append(1)
        return recorded

    monkeypatch.setattr(graphs, "can_record", lambda device: True)
    monkeypatch.setattr(graphs, "record", counted)
    monkeypatch.setattr("lit_dlm.backbone.decoders.cpu_decoder", lambda *_, **__: None)
    return seen
