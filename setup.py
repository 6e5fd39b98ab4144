"""The one optional C file; everything else about the package is in pyproject.toml."""

from setuptools import Extension, setup

kernel = Extension(
    "xbuf._host._kernel",
    ["xbuf/_host/_kernel.c"],
    extra_compile_args=["-O3", "-fno-wrapv"],
    py_limited_api=True,
    optional=True,
)
setup(ext_modules=[kernel], options={"bdist_wheel": {"py_limited_api": "cp311"}})
