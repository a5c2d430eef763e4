"""An event-driven PyTorch trainer: one plain loop, observed concurrently."""

import lazy_loader

__version__ = "0.1.0"

# The names are in `__init__.pyi`. Loading them lazily keeps torch out of a monitor's process.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
