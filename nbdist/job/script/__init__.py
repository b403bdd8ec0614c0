"""Jobs in a plain script under ``torchrun``, with no notebook."""

from nbdist.job.script.life import Script, init

__all__ = ["Script", "init"]
