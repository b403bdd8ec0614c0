"""Modules that compute on another worker."""

from nbdist.ps.remote.module import RemoteModule, with_remote_modules

__all__ = ["RemoteModule", "with_remote_modules"]
