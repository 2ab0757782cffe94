"""A variable whose slices an XLA host keeps, on its devices."""

import weakref
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.backends.bridge import hosts
from meshipu.backends.bridge.devices import site_of
from meshipu.backends.bridge.sessions import Bridge
from meshipu.backends.xla.sites import Declaration
from meshipu.errors import UserError
from meshipu.ir.layout import Part, parts_of
from meshipu.ir.types import DType, Value
from meshipu.runtime.devices import host_of
from meshipu.runtime.functions import Tensor
from meshipu.runtime.storage import Distribution, Storage


class HostStorage(Storage):
    """TensorFlow sees one copy of a part on each host, which hands it to its devices."""

    def __init__(self, name: str, distribution: Distribution) -> None:
        super().__init__(name, distribution)
        if not (self.dtype.is_numeric or self.dtype.is_bool):
            raise UserError(
                f"Variable {name!r} holds {self.dtype.name}, which XLA lacks. Choose the "
                "tensorflow back end."
            )
        self.number, self._session = hosts.new_number(), Bridge.current().session
        site = site_of(distribution.mesh, distribution.devices)
        value = Value(self.dims, DType.named(self.dtype.base_dtype.name))
        hosts.call("declare", self.number, Declaration(name, site, value))
        weakref.finalize(self, hosts.forget, self.number).atexit = False
        for part, device in zip(parts_of(self.dims, distribution.mesh), distribution.devices):
            self.copies.setdefault(part, {})[host_of(device)] = self.number

    def read_part(self, part: Part) -> Tensor:
        with tf.device(host := next(iter(self.copies[part]))):
            data = hosts.variable_op("get", host, self._session, self.number, part)
            return hosts.from_bytes(data, self.shape, self.dtype)

    def assign_part(self, part: Part, value: Tensor) -> list[Any]:
        return [
            hosts.variable_op("put", host, self._session, self.number, part, value).op
            for host in self.copies[part]
        ]

    def is_initialized(self) -> Tensor:
        own = dict.fromkeys(host for copies in self.copies.values() for host in copies)
        answers = [hosts.variable_op("has", host, self._session, self.number) for host in own]
        return tf.reduce_all(tf.cast(tf.concat(answers, 0), tf.bool))
