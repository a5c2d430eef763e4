from .harness import Harness as Harness
from .recorder import Recorder as Recorder
from .script import scripted_run as scripted_run
from .tiny import tiny_loaders as tiny_loaders
from .tiny import tiny_model as tiny_model
from .tiny import tiny_step as tiny_step
from .tiny import tiny_trainer as tiny_trainer
