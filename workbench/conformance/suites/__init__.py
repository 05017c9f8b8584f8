"""The built-in suites, by name."""

from collections.abc import Mapping
from types import MappingProxyType

from workbench.conformance.suite import Suite
from workbench.conformance.suites import convolutions, depthwise, elementwise, matrices, sampling

SUITES: Mapping[str, Suite] = MappingProxyType(
    {
        suite.name: suite
        for module in (depthwise, convolutions, matrices, sampling, elementwise)
        for suite in module.SUITES
    }
)
