"""For testing subscribers and programs that use evtrain, with no sleeps."""

import lazy_loader

# Lazily, because pytest loads the plugin in every project, and only the tiny model needs torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
