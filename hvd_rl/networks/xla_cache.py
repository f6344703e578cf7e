"""Keeps what XLA compiles from piling up in a process that runs many jobs.

TensorFlow holds on to a compiled function in two places, even when its `tf.function` is gone. Each device has a cache
of programs that never drops one: a small job leaves 300 memory mappings there, and a process dies at Linux's limit of
65,530. And its runtime keeps the function's graph. `tests/networks/test_xla_cache.py` pins the private names used here.
"""

import functools
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.core.framework import resource_handle_pb2, tensor_pb2
from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function import atomic_function
from tensorflow.python.framework import ops

# The resources' C++ types, as `typeid` names them.
_PROFILER = "N10tensorflow25DeviceCompilationProfilerE"
_COMPILER = "N10tensorflow14DeviceCompilerIN3xla15LocalExecutableENS1_11LocalClientEEE"
_PJRT_COMPILER = "N10tensorflow14DeviceCompilerIN3xla20PjRtLoadedExecutableENS1_10PjRtClientEEE"
_TYPES_BY_NAME = {
    "device_compilation_profiler": _PROFILER,
    "pjrt_device_compilation_profiler_GPU": _PROFILER,
    "xla_device_compiler": _COMPILER,
    "pjrt_device_compiler_GPU": _PJRT_COMPILER,
}


def behind_a_call(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a function to compile in place of `function`, whose graph is one call of that.

    TensorFlow searches what XLA is to compile for constant arguments, and keeps each graph that it has searched for
    good: 20 MB for a small update. The search enters loops and calls of a `tf.function`, but not this older kind of
    call, which XLA inlines all the same. So no argument may decide a shape, and no gradient may pass through the call.
    """

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        def inlined() -> Any:
            return function(*tf.nest.map_structure(_in_this_graph, arguments))

        body = tf.function(inlined, autograph=False).get_concrete_function()
        graph = tf.compat.v1.get_default_graph()
        body.add_to_graph(graph)
        for variable in body.variables:
            graph.watch_variable(variable)
        inputs = [graph.capture(tensor) for tensor in body.captured_inputs]
        signature = body.function_def.signature
        operation = graph.create_op(signature.name, inputs, name="body", op_def=signature)
        atomic_function._set_read_only_resource_inputs_attr(operation, body.graph)  # such reads need no order
        for output, inner in zip(operation.outputs, body.outputs, strict=True):
            output.set_shape(inner.shape)
        return body.function_type.pack_output(operation.outputs)

    return call


def _in_this_graph(value: Any) -> Any:
    """Copies an outer graph's tensor. Keras' optimizers refuse gradients that belong to several graphs."""
    return tf.identity(value) if tf.is_symbolic_tensor(value) else value


def with_own_gradient(function: Callable[..., tuple[tf.Tensor, Any]], *arguments: tf.Tensor) -> tf.Tensor:
    """Calls a function that returns a tensor and its gradient's function, as `tf.custom_gradient` does.

    That registers the gradient for good, and with it the whole graph. Here the graph holds its gradient instead.
    """
    result = tf.custom_gradient(function)(*arguments)
    if tf.is_symbolic_tensor(result):
        entry = ops._gradient_registry._registry[result.op.get_attr("_gradient_op_type").decode()]
        graph = result.graph
        graph.own_gradients = [*getattr(graph, "own_gradients", []), entry["type"]]
        entry["type"] = weakref.proxy(entry["type"])
    return result


def operations_of(graph: tf.Graph) -> list[Any]:
    """Returns a graph's operations in a form to compare, with those `behind_a_call` in place of the call."""
    definition = graph.as_graph_def()
    bodies = {function.signature.name: function for function in definition.library.function}
    operations: list[Any] = []
    for node in definition.node:
        if body := bodies.get(node.op):
            operations += [*node.input, *body.signature.input_arg, *body.node_def, dict(body.ret)]
        else:
            operations.append(node)
    return operations


def free_compiled_programs() -> None:
    """Empties the caches of all CPUs and GPUs. A function that is still in use is compiled again at its next call.

    TensorFlow has no call for this. But a cache is a resource, which can be destroyed by its handle, and is made anew.
    It leaves them as they are while another thread is inside TensorFlow, since that may be running one of the programs.
    """
    if not context.context()._initialized:  # an op would settle the devices and threads before a job has
        return
    devices = [*tf.config.list_logical_devices("CPU"), *tf.config.list_logical_devices("GPU")]
    for device in devices:
        for name, type_name in _TYPES_BY_NAME.items():
            handle = _handle(device.name, name, type_name)
            with tf.device(device.name):
                tf.raw_ops.SyncDevice()
                if _another_thread_is_in_tensorflow():
                    return
                tf.raw_ops.DestroyResourceOp(resource=handle, ignore_lookup_error=True)
    context.context().clear_kernel_cache()  # tf.data's kernels there keep a copy of their functions


def _handle(device: str, name: str, type_name: str) -> tf.Tensor:
    """Returns the handle of a resource in the device's default container."""
    handle = resource_handle_pb2.ResourceHandleProto(
        device=f"/job:localhost/replica:0/task:0{device}",
        container="localhost",
        name=name,
        hash_code=_hash64(type_name),
    )
    tensor = tensor_pb2.TensorProto(dtype=tf.resource.as_datatype_enum, resource_handle_val=[handle])
    return tf.io.parse_tensor(tensor.SerializeToString(), tf.resource)


def _hash64(text: str) -> int:
    """Returns TensorFlow's `Hash64` of the text. Python sees only its remainders, and two of them settle it."""
    low_bits = int(tf.strings.to_hash_bucket(text, 1 << 62))
    remainder = int(tf.strings.to_hash_bucket(text, 5))
    candidates = range(low_bits, 1 << 64, 1 << 62)
    return next(candidate for candidate in candidates if candidate % 5 == remainder)


def _another_thread_is_in_tensorflow() -> bool:
    for thread_id, innermost in sys._current_frames().items():
        modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(innermost))
        if thread_id != threading.get_ident() and any(module.startswith("tensorflow.") for module in modules):
            return True
    return False
