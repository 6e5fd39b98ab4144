"""Buffers as pytrees."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from numpy.testing import assert_array_equal

from xbuf import Buffer, HostBuffer, Platform, Shape, XbufError

VALUES = np.arange(16, dtype="float32").reshape(4, 4)


@pytest.fixture(params=[None, AxisType.Auto, AxisType.Explicit], ids=str)
def x(request):
    host = HostBuffer(VALUES, "row column")
    if request.param is None:
        yield host.to_device()
        return
    with jax.set_mesh(jax.make_mesh((2,), ("model",), axis_types=(request.param,))):
        yield host.to_device(shard={"column": "model"})


def test_jit_traces_once_for_each_set_of_tags(x):
    traced = []

    @jax.jit
    def first_row(x):
        traced.append(repr(x))
        return x.choose(row=0)

    assert_array_equal(first_row(x), VALUES[0])
    assert first_row(x).shape == Shape(column=4)
    assert_array_equal(first_row(x.with_tags("column row")), VALUES[:, 0])
    assert traced == [
        "Buffer(float32[row=4, column=4], abstract)",
        "Buffer(float32[column=4, row=4], abstract)",
    ]


def test_grad(x):
    def loss(x):
        return (x.assign(0, row=1).T.slice(column=(1, 4)).merge(flat="column row").array ** 2).sum()

    expected = 2 * VALUES
    expected[1], expected[:, 0] = 0, 0
    for gradient in (jax.grad(loss)(x), jax.jit(jax.grad(loss))(x)):
        assert gradient.shape == x.shape
        assert_array_equal(gradient, expected)


@pytest.mark.parametrize("axis", [0, 1])
def test_vmap_never_mislabels_an_axis(x, axis):
    def reverse(line):
        assert line.tags == (None,)
        return line.with_tags("rest").slice(rest=(None, None, -1))

    result = jax.vmap(reverse, axis)(x)
    assert result.tags == jax.vmap(lambda line: line, axis)(x).tags == (None, None)
    assert_array_equal(result, np.moveaxis(VALUES, axis, 0)[:, ::-1])


def test_scan_keeps_the_tags_of_its_carry(x):
    def step(total, row):
        assert (total.tags, row.tags) == (("column",), (None,))
        return jax.tree.map(jnp.add, total, row.with_tags("column")), total

    total, history = jax.lax.scan(step, x.choose(row=0), x)
    assert (total.tags, history.tags) == (("column",), (None, None))
    assert_array_equal(total, VALUES[0] + VALUES.sum(0))


def test_a_traced_index_is_refused_as_it_cannot_be_checked(x):
    def copy_row(at, y):
        return y.assign(x.choose(row=0), row=at)

    with pytest.raises(XbufError, match=r"must be an integer.*\.array"):
        jax.lax.fori_loop(0, 4, copy_row, x)


def test_real_buffers_work_inside_jit(x):
    def run(row):
        zeros = Platform("cpu").zeros({"column": 4}, mesh=getattr(x.sharding, "mesh", None))
        return x.assign(row, row=0).assign(zeros, row=1).assign(x.choose(row=0), row=2)

    assert np.asarray(jax.jit(run)(jnp.full(4, 7.0)))[:, 1].tolist() == [7, 0, 1, 13]


def test_trees(x):
    [(path, leaf)] = jax.tree.leaves_with_path({"w": x})
    assert (jax.tree_util.keystr(path), leaf is x.array) == ("['w'].array", True)
    assert jax.tree.map(jnp.add, x, x).shape == x.shape
    assert jax.tree.map(jnp.sum, x).shape == Shape()
    assert repr(jax.tree.map(lambda _: "any", x)) == "Buffer('any', ('row', 'column'))"
    with pytest.raises(ValueError, match="row"):
        jax.tree.map(jnp.add, x, x.T)


def test_abstract_buffers(x):
    abstract = jax.eval_shape(lambda x: x.T.astype("bfloat16"), x)
    assert repr(abstract) == "Buffer(bfloat16[column=4, row=4], abstract)"
    assert_array_equal(jax.jit(lambda x: x.T).lower(x).compile()(x), VALUES.T)


def test_jax_numpy_takes_a_buffer(x):
    assert jnp.sum(x) == VALUES.sum()
    assert_array_equal(Buffer(jnp.negative(x), x.tags), -VALUES)


def test_donation(x):
    result = jax.jit(lambda x: x.assign(-1, row=2), donate_argnums=0)(x)
    assert x.array.is_deleted()
    assert np.asarray(result)[:, 0].tolist() == [0, 4, -1, 12]
