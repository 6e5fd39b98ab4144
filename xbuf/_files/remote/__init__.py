"""Checkpoints behind a URL: the Hugging Face hub, HTTP servers, S3 and Google Cloud Storage.

`ranges` holds what all of them share: one version of a file, read by range requests. `bucket` asks for
ranges through obstore. `protocol` asks over HTTP, for `web` and for `hub`, which adds commits and a cache.
"""

from xbuf._files.remote.urls import locate

__all__ = ["locate"]
