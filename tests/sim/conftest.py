"""These tests need the simulator around them, as `make test-sim` has it."""

from tests.gpu.cases import SIMULATED

collect_ignore_glob = [] if SIMULATED else ["test_*.py"]
