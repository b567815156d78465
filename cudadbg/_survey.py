"""Where pickles from release 0.1 look for DeviceHealth."""

from ._health.result import DeviceHealth as DeviceHealth
