import pickle

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

from xbuf import Buffer, HostBuffer, Platform, PlatformError, Shape, ShapeError

CPU = Platform("cpu")


def test_the_cpu():
    assert Platform.auto() == CPU == pickle.loads(pickle.dumps(CPU))
    assert (CPU.name, CPU.devices) == ("cpu", jax.devices("cpu"))
    assert [use.device for use in CPU.memory()] == CPU.devices


@pytest.mark.parametrize("name", ["gpu", "cuda", "rocm", "tpu"])
def test_a_missing_platform_is_never_the_cpu(name):
    with pytest.raises(PlatformError, match=f"no {name} devices.*pip install 'jax.*JAX_PLATFORMS is 'cpu'"):
        Platform(name)


def test_meshes():
    mesh = CPU.mesh({"self": -1}, model=2)
    assert (dict(mesh.shape), mesh.axis_types) == ({"self": 4, "model": 2}, (AxisType.Auto,) * 2)
    assert list(CPU.mesh(model=3).devices) == CPU.devices[:3]


@pytest.mark.parametrize("sizes", [{}, {"a": 16}, {"a": 3, "b": -1}, {"a": -1, "b": -1}, {"a": 0}, {"a": -2}])
def test_impossible_meshes(sizes):
    with pytest.raises(ShapeError, match="multiply to at most 8"):
        CPU.mesh(**sizes)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("dtype", ["bool", "bfloat16", "int4", "complex64"])
def test_zeros_are_made_on_the_devices(dtype, axis_type):
    mesh = jax.make_mesh((4,), ("model",), axis_types=(axis_type,))
    with jax.transfer_guard("disallow_explicit"):
        zeros = CPU.zeros({"a": 3, "b": 8}, dtype, mesh=mesh, shard={"b": "model"})
    assert (zeros.dtype, zeros.shards[3].shape) == (dtype, Shape(a=3, b=2))
    assert zeros.to_host().bytes() == bytes(zeros.nbytes)


def test_put_gives_a_tree_of_buffers():
    weights = HostBuffer(np.ones((4, 2), "float32"), "vocab embed")
    tree = {
        "host": weights,
        "more": [weights.T.lazy(), weights.to_device()],
        "ids": np.arange(3, dtype="int8"),
    }
    result = CPU.put(tree, mesh=CPU.mesh(model=2), shard={"vocab": "model"}, dtype="bfloat16")
    assert jax.tree.map(lambda x: repr(x.shards[1]), result, is_leaf=lambda x: isinstance(x, Buffer)) == {
        "host": "Buffer(bfloat16[vocab=2, embed=2], cpu:1)",
        "more": ["Buffer(bfloat16[embed=2, vocab=2], cpu:1)", "Buffer(bfloat16[vocab=2, embed=2], cpu:1)"],
        "ids": "Buffer(int8[3], cpu:1)",
    }
