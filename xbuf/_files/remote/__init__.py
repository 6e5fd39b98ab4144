"""Checkpoints behind a URL: the Hugging Face hub, HTTP servers, S3 and Google Cloud Storage.

`ranges` holds what all of them share: one version of a file, read by range requests. `web` and `bucket`
each say how a range is asked for, and `hub` adds commits and the hub's cache to `web`.
"""

from xbuf._files.remote.urls import locate

__all__ = ["locate"]
