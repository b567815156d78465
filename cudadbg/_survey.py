"""Where pickles from release 0.1 look for DeviceHealth."""

from ._health.probe import DeviceHealth as DeviceHealth
