"""Probe environments and the contract that every agent passes."""

from jaxrl.testing.contract import checks_for
from jaxrl.testing.probes import probe
from jaxrl.testing.trial import Candidate, Trial

__all__ = ["Candidate", "Trial", "checks_for", "probe"]
