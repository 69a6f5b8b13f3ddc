"""The parts of the cpu and gpu suites, and the peers that they measure against."""
