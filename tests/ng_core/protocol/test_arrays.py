import numpy
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from ng_core.protocol.arrays import pack, unpack
from ng_core.protocol.errors import MeshError

ARRAYS = arrays(st.sampled_from(["?", "u1", "i8", "f4", "f8"]), array_shapes(min_side=0, max_side=3))


def described(named):
    return {name: (array.dtype, array.shape, array.tobytes()) for name, array in named.items()}


@given(st.dictionaries(st.text("abc.", min_size=1), ARRAYS.map(numpy.transpose), min_size=1))
def test_the_library_and_a_remembered_layout_read_the_same(named):
    data = pack(named)
    for found in (safetensors.numpy.load(data), unpack(data), unpack(data)):
        assert described(found) == described(named)


def test_a_remembered_header_does_not_excuse_a_body_of_another_size():
    unpack(data := pack({"state": numpy.zeros(4)}))
    for wrong in (data[:-1], data + b"\0", b""):
        with pytest.raises(MeshError, match="safetensors"):
            unpack(wrong)
