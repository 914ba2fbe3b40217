"""The parts of the scenario `features`."""
